"""Two shots: a reduce-scatter into one buffer, whose owners push their sums into the other as a gather does.

The work is one queue, level by level down the shards: sum this rank's strips of a level, and then finish every
rank's rows of the level above. So no strip, on any rank, follows a wait for its own rows, and none deadlocks.
"""

import triton.language as tl

from agg.kernels.portable.gemm_ar.epilogue import add_sources, finish_rows
from agg.kernels.portable.gemm_ar.inbox import finish_from_inbox
from agg.kernels.portable.gemm_ar.one_shot import cross_link, push_to_all
from agg.kernels.portable.gemm_ar.signals import broadcast_pieces
from agg.kernels.portable.inbox import is_intact
from agg.kernels.portable.reduce_role import Sums
from agg.kernels.protocol.all_reduce import Epilogue
from agg.kernels.protocol.arrivals import acquire_cells, acquire_rows
from agg.kernels.protocol.call import Call, claim, end_claims
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import CELL_COLUMNS, NEXT_CHUNK, PIECE_ROWS, PIECE_VECTORS
from agg.kernels.protocol.instructions import cdiv, device_function, loop_bound
from agg.kernels.protocol.trace_events import PER_STRIP, RATE_LIMITED, WAITING, record_event

# A strip is a segment wide, and a level of one to four pieces high.
STRIP_COLUMNS = tl.constexpr(8 * PIECE_VECTORS.value)
_COLUMNS_PER_POLL = tl.constexpr(8 * CELL_COLUMNS.value)
_FINISH_COLUMNS = tl.constexpr(1024)
# The most that a stage of loads holds: a step of rows, their residual and the bias.
STAGE_ELEMENTS = (2 * PIECE_ROWS.value + 1) * _FINISH_COLUMNS.value
PER_ITEM = tl.constexpr(PER_STRIP.value + 1)


@device_function
def _sum_strip(
    call: Call, gather: Call, sums: Sums, link: EmulatedLink | None, inbox: tl.tensor, row: tl.tensor,
    column: tl.tensor, activity: tl.tensor, trace_events: tl.tensor | None, slot: tl.tensor, CONST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """False if the abort came first. A peer whose partial sums are here has begun, so its other buffer is free."""
    HEIGHT: tl.constexpr = CONST.level_rows
    n, height = sums.n_vectors * 8, tl.minimum(HEIGHT, sums.rows - row)
    healthy = tl.full((), True, tl.int1)
    for left in range(loop_bound(column), loop_bound(tl.minimum(column + STRIP_COLUMNS, n)), _COLUMNS_PER_POLL):
        if healthy:
            healthy = acquire_cells(call, row, height, left, tl.minimum(_COLUMNS_PER_POLL, n - left), n)
    if healthy:
        record_event(trace_events, slot + 1, activity)
        rows, columns = (row + tl.arange(0, HEIGHT))[:, None], (column + tl.arange(0, STRIP_COLUMNS))[None, :]
        places, inside = rows.to(tl.int64) * n + columns, (rows < sums.rows) & (columns < n)
        strip = add_sources(sums, call.exchange.data, places, inside, CONST.load_stages)
        if inbox == 0:
            push_to_all(gather, sums, inbox, row, column, strip)
        if link is not None:
            record_event(trace_events, slot + 2, RATE_LIMITED)
        healthy = cross_link(call, link, height * tl.minimum(STRIP_COLUMNS, n - column))
        if inbox != 0:
            push_to_all(gather, sums, inbox, row, column, strip)
        elif healthy:
            broadcast_pieces(gather, row, height, column // STRIP_COLUMNS, sums.n_vectors)
    return healthy


@device_function
def _finish_piece(
    gather: Call, sums: Sums, epilogue: Epilogue, inbox: tl.tensor, healthy: tl.tensor, owner: tl.tensor,
    top: tl.tensor, activity: tl.tensor, trace_events: tl.tensor | None, slot: tl.tensor, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A row of `owner`'s pieces. Padding is waited for too, to know the owner done with its first buffer."""
    row, end_row = owner * sums.rows + top, owner * sums.rows + tl.minimum(top + PIECE_ROWS, sums.rows)
    segments, landed = cdiv(sums.n_vectors, PIECE_VECTORS), gather.exchange.data
    if inbox != 0:
        healthy = finish_from_inbox(
            gather, sums, epilogue, healthy, row, end_row, PIECE_ROWS, _FINISH_COLUMNS, False
        )
    else:
        if healthy:
            healthy = acquire_rows(gather, row, end_row, segments * 0, segments, sums.n_vectors) >= segments
        record_event(trace_events, slot + 1, activity)
        finish_rows(sums, epilogue, landed, healthy, row, end_row, PIECE_ROWS, _FINISH_COLUMNS, False, STAGES)
    return healthy


@device_function
def sum_and_gather(
    call: Call, gather: Call, sums: Sums, epilogue: Epilogue, link: EmulatedLink | None, inbox: tl.tensor,
    ctas: tl.tensor, activity: tl.tensor, trace_events: tl.tensor | None, first_slot: tl.tensor,
    CONST: tl.constexpr,
) -> None:  # fmt: skip
    """After an abort it goes on, to poison the rest."""
    HEIGHT: tl.constexpr = CONST.level_rows
    levels, strips = cdiv(sums.rows, HEIGHT), cdiv(sums.n_vectors, PIECE_VECTORS)
    pieces = sums.world * (HEIGHT // PIECE_ROWS)
    items = levels * (strips + pieces)
    healthy = is_intact(call)
    item = claim(call, NEXT_CHUNK)
    while item < items:
        # The first level has no rows above it, and none has strips after the last.
        place = item + tl.where(item < strips, 0, pieces)
        place += tl.where(place < items, 0, strips)
        level, index = place // (strips + pieces), place % (strips + pieces)
        slot = first_slot + item * PER_ITEM
        record_event(trace_events, slot, WAITING)
        if index < strips:
            if healthy:
                healthy = _sum_strip(
                    call, gather, sums, link, inbox, level * HEIGHT, index * STRIP_COLUMNS, activity, trace_events,
                    slot, CONST,
                )  # fmt: skip
        else:
            owner, top = (
                (index - strips) % sums.world,
                (level - 1) * HEIGHT + (index - strips) // sums.world * PIECE_ROWS,
            )
            if top < sums.rows:
                healthy = _finish_piece(
                    gather, sums, epilogue, inbox, healthy, owner, top, activity, trace_events, slot,
                    CONST.load_stages,
                )  # fmt: skip
        item = claim(call, NEXT_CHUNK)
    end_claims(call, NEXT_CHUNK, item, items, ctas)
