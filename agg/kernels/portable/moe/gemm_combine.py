"""The persistent kernel of grouped GEMM + combine.

The epilogue applies the router's weights. It pushes a token's only row on this rank straight to the token's owner,
and leaves the others to be added up first. Tiles go a panel of columns at a time, so the link works throughout.
"""

import triton
import triton.language as tl

from agg.kernels.portable.fp8 import multiply_whole_k
from agg.kernels.portable.moe.groups import Groups, load_groups, locate_tile
from agg.kernels.portable.moe.signals import NEXT_TILE, PANELS, begin_claim, leave, release_work
from agg.kernels.portable.moe.sum_role import Combine, add_panels, panel_columns, row_targets
from agg.kernels.portable.moe.tables import PANEL_COLUMNS, Tables, weight_of
from agg.kernels.portable.tile_steps import subtiles
from agg.kernels.protocol.call import Call, CtaRoles, announce, enter, wait_for_buffer
from agg.kernels.protocol.emulated_link import EmulatedLink, arrival_time, book_link, wait_for_signal_time
from agg.kernels.protocol.exchange import COMPUTE_ROLE, INTRA_ROLE, Exchange
from agg.kernels.protocol.instructions import cdiv, device_function, narrow, sum_of
from agg.kernels.protocol.signals import AbortFlag, finish_add
from agg.kernels.protocol.trace_events import (
    COMPUTING,
    COPYING,
    DONE,
    PER_PARTIAL,
    SUMMING,
    WAITING,
    Trace,
    record_event,
)


@device_function
def _push_tile(
    call: Call, tables: Tables, combine: Combine, entries: tl.tensor, real: tl.tensor, column: tl.tensor,
    accumulator: tl.tensor, CONST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores the rows that are `real`. Returns the bytes that went to other ranks."""
    HALF: tl.constexpr = CONST.block_n // 2
    codes, hidden = entries.to(tl.int32), tables.hidden_vectors * 8
    left, right = subtiles(narrow(accumulator * weight_of(entries)[:, None], combine.out.dtype.element_ty))
    starts, crosses = row_targets(call.exchange, tables, combine, codes, CONST.top_k)
    columns = column + tl.arange(0, HALF)[None, :]
    places = tl.multiple_of(starts.to(combine.out.dtype), 16)[:, None] + columns
    tl.store(places, left, real[:, None] & (columns < hidden))
    tl.store(places + HALF, right, real[:, None] & (columns + HALF < hidden))
    return sum_of((real & crosses).to(tl.int32)) * tl.minimum(CONST.block_n, hidden - column) * 2


@device_function
def _count_tile(call: Call, tables: Tables, link: EmulatedLink | None, panel: tl.tensor, due_ns: tl.tensor) -> None:
    if wait_for_signal_time(link, due_ns, call.abort_flag, call.exchange.rank):
        release_work(tables, PANELS + 2 * panel, 1)


@device_function
def _compute_tiles(
    call: Call, tables: Tables, combine: Combine, groups: Groups, link: EmulatedLink | None,
    a: tl.tensor_descriptor, weight: tl.tensor_descriptor, trace_events: tl.tensor | None, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """A tile is counted after the next one's sum, by when its stores have crossed the link; the last at once."""
    hidden, per_panel = tables.hidden_vectors * 8, groups.blocks * (PANEL_COLUMNS // CONST.block_n)
    item, rows = finish_add(begin_claim(tables, NEXT_TILE)), tl.arange(0, CONST.block_m)
    uncounted, due_ns, slot = item * 0 - 1, tl.full((), 0, tl.int64), item * 0
    while item < groups.blocks * cdiv(hidden, CONST.block_n):
        panel, slot = item // per_panel, tl.num_programs(0) + item * PER_PARTIAL
        record_event(trace_events, slot, COMPUTING)
        columns = cdiv(panel_columns(tables, panel), CONST.block_n)
        tile = locate_tile(groups, item % per_panel, columns, combine.group_m, 1, CONST)
        column = panel * PANEL_COLUMNS + tile.column_block * CONST.block_n
        entries = tl.load(tables.entries + tile.row + rows, mask=rows < tile.rows, other=0)
        accumulator = multiply_whole_k(a, tile.row, weight, tile.expert * hidden + column, combine.width, CONST)
        if uncounted >= 0:
            record_event(trace_events, slot + 1, WAITING)
            _count_tile(call, tables, link, uncounted, due_ns)
            record_event(trace_events, slot + 2, COMPUTING)
        next_claim = begin_claim(tables, NEXT_TILE)
        size_bytes = _push_tile(call, tables, combine, entries, rows < tile.rows, column, accumulator, CONST)
        due_ns = arrival_time(link, book_link(link, size_bytes), size_bytes)
        uncounted, item = panel, finish_add(next_claim)
    if uncounted >= 0:
        record_event(trace_events, slot + 3, WAITING)
        _count_tile(call, tables, link, uncounted, due_ns)


@triton.jit
def gemm_combine_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, roles: CtaRoles, tables: Tables,
    combine: Combine, trace: Trace, a_tiles: tl.tensor_descriptor, weight_tiles: tl.tensor_descriptor,
    CONST: tl.constexpr,
) -> None:  # fmt: skip
    """The first tickets compute: here they are the producers."""
    record_event(trace.events, tl.program_id(0), WAITING)
    ticket, epoch = enter(exchange)
    call = Call(exchange, abort_flag, None, None, ticket, epoch)
    computes = ticket < tl.num_programs(0) - roles.comm_ctas
    announce(call, tl.where(computes, COMPUTE_ROLE, INTRA_ROLE))
    healthy = wait_for_buffer(call)
    groups = load_groups(tables, healthy, CONST)
    if computes:
        _compute_tiles(call, tables, combine, groups, link, a_tiles, weight_tiles, trace.events, CONST)
    if (computes == 0) | (roles.rejoin != 0):
        slot = tl.num_programs(0) + groups.blocks * cdiv(tables.hidden_vectors * 8, CONST.block_n) * PER_PARTIAL
        activity = tl.where(computes, SUMMING, COPYING)
        add_panels(call, tables, combine, link, groups.blocks, healthy, activity, trace.events, slot, CONST)
    leave(tables)
    record_event(trace.events, trace.end_slot + tl.program_id(0), DONE)
