"""Grouped GEMM + combine: the epilogue pushes a token's only row to its owner, and spare warps add up the others.

A panel's tiles are counted by their rows, whose total any warp can read.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from agg.kernels.portable.moe.groups import locate_tile
from agg.kernels.portable.moe.signals import NEXT_TILE, PANELS
from agg.kernels.portable.moe.sum_role import Combine, panel_columns, row_targets
from agg.kernels.portable.moe.tables import PANEL_COLUMNS, Tables, load_codes, weight_of
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import Exchange
from agg.kernels.protocol.signals import AbortFlag
from agg.kernels.protocol.trace_events import COMPUTING, SUMMING
from agg.kernels.sm90.channel import Channel, arrive, make_barriers, make_channel, peek, post, receive, release
from agg.kernels.sm90.entry import begin_entry, finish_entry, read_entry
from agg.kernels.sm90.epilogue import SplitK, add_parts, store_part
from agg.kernels.sm90.gemm_rs import TILES_IN_FLIGHT
from agg.kernels.sm90.instructions import fence_release, from_first_lane, lane
from agg.kernels.sm90.moe.last_wave import (
    LastWave,
    Part,
    as_word,
    ends_tile,
    from_word,
    part_of,
    plan_split,
    steps_of,
)
from agg.kernels.sm90.moe.signals import begin_add, leave
from agg.kernels.sm90.moe.sum_role import Sums, add_panels, count_lanes
from agg.kernels.sm90.moe.tiles import load_groups, store_rows, stored_rows
from agg.kernels.sm90.pipeline import (
    CONSUMER_ROWS,
    SUBTILE_COLUMNS,
    Pipeline,
    accumulator_layout,
    allocate_pipeline,
    bands_of,
    init_pipeline,
    load_rows,
    load_weight,
    multiply_rows,
    next_stage,
)
from agg.kernels.sm90.signals import book_link, wait_for_link
from agg.kernels.sm90.tracing import Trace, record_end, record_event

# All partitions but the loader, whose last claim the signaller outlasts.
_LEAVING = gl.constexpr(4)


class _Call(NamedTuple):
    exchange: Exchange
    abort_flag: AbortFlag
    link: EmulatedLink | None
    tables: Tables
    combine: Combine
    top_k: gl.tensor
    rejoin: gl.tensor
    last_wave: LastWave
    trace: Trace | None
    entry: Channel
    notices: Channel  # per tile: its rows (0 after the last), first row, column and `Part`
    pushed: gl.shared_memory_descriptor  # per notice: the consumers have stored its tile
    pipeline: Pipeline


@gluon.jit
def _loader(
    call: _Call, a: tma.tensor_descriptor, a_bands: tma.tensor_descriptor, weight: tma.tensor_descriptor,
    EXPERT_LANES: gl.constexpr, TILING: gl.constexpr,
) -> None:  # fmt: skip
    """After an abort the tables may be half written, so there are no tiles."""
    tables, hidden, zero = call.tables, call.tables.hidden_vectors * 8, gl.to_tensor(0)
    events, pending = record_event(call.trace, zero, COMPUTING), begin_add(tables, NEXT_TILE)
    groups = load_groups(tables, EXPERT_LANES, TILING)
    tiles = gl.where(read_entry(call.entry).may_push, groups.blocks * gl.cdiv(hidden, TILING.block_n), 0)
    per_panel, item = groups.blocks * (PANEL_COLUMNS // TILING.block_n), from_first_lane(pending)
    whole_tiles, parts = plan_split(call.last_wave, tiles)
    cursor, turn = (zero, zero), zero
    while item < whole_tiles + (tiles - whole_tiles) * parts:
        number, part = part_of(item, whole_tiles, parts)
        panel = number // per_panel
        columns = gl.cdiv(panel_columns(tables, panel), TILING.block_n)
        tile = locate_tile(groups, number % per_panel, columns, call.combine.group_m, 1, TILING)
        column = panel * PANEL_COLUMNS + tile.column_block * TILING.block_n
        post(call.notices, turn, (tile.rows, tile.row, column, as_word(part)))
        first, end = steps_of(part, gl.cdiv(call.combine.width, TILING.block_k))
        bands = bands_of(tile.rows, TILING)
        for step in range(first, end):
            load_weight(call.pipeline, cursor, weight, tile.expert * hidden + column, step, bands, TILING)
            load_rows(call.pipeline, cursor, a, a_bands, tile.row, step, bands, TILING)
            cursor = next_stage(cursor, TILING)
        item, turn = from_first_lane(begin_add(tables, NEXT_TILE)), turn + 1
    post(call.notices, turn, (zero,))
    record_event(call.trace, events, SUMMING)


@gluon.jit
def _push_part(
    call: _Call, part: Part, subtiles: gl.tuple, starts: gl.tensor, real: gl.tensor, vectors: gl.tensor,
    CONSUMER: gl.constexpr, TILING: gl.constexpr,
) -> None:  # fmt: skip
    """Of a split tile's consumers that have the same rows, the last adds all parts and pushes them."""
    width: gl.constexpr = subtiles[0].shape[1]
    split, strip = (
        SplitK(part.parts, call.last_wave.sums),
        part.split_tile * (TILING.block_m // CONSUMER_ROWS) + CONSUMER,
    )
    if store_part(call.exchange, split, subtiles, strip, part.number):
        for index in range(len(subtiles)):
            subtile, column = add_parts(split, subtiles[0], strip * len(subtiles) + index), index * width
            store_rows(
                (subtile,), starts + column * 2, real, vectors - column // 8, call.combine.out.dtype.element_ty
            )


@gluon.jit
def _push_tiles(call: _Call, CONSUMER: gl.constexpr, TILING: gl.constexpr) -> None:
    """A tile's entries load while it is multiplied."""
    tables, combine, zero = call.tables, call.combine, gl.to_tensor(0)
    width: gl.constexpr = min(TILING.block_n, SUBTILE_COLUMNS)
    summed = CONSUMER * CONSUMER_ROWS + gl.arange(
        0, CONSUMER_ROWS, gl.SliceLayout(1, accumulator_layout(width, 16))
    )
    stored = stored_rows(width, CONSUMER)
    notice, cursor, turn = receive(call.notices, zero), (zero, zero), zero
    while notice[0] > 0:
        rows, row, column, word = notice
        entries = gl.load(tables.entries + row + summed, summed < rows, 0)
        codes, part = load_codes(tables, row + stored, stored < rows), from_word(word)
        first, end = steps_of(part, gl.cdiv(combine.width, TILING.block_k))
        subtiles, cursor = multiply_rows(call.pipeline, cursor, end - first, rows, CONSUMER, TILING)
        starts = row_targets(call.exchange, tables, combine, codes, call.top_k)[0] + column * 2
        weighted: gl.tuple = ()
        for index in gl.static_range(len(subtiles)):
            weighted += (subtiles[index] * weight_of(entries)[:, None],)
        vectors = tables.hidden_vectors - column // 8
        if part.parts == 1:
            store_rows(weighted, starts, stored < rows, vectors, combine.out.dtype.element_ty)
        elif rows > CONSUMER * CONSUMER_ROWS:
            _push_part(call, part, weighted, starts, stored < rows, vectors, CONSUMER, TILING)
        arrive(call.pushed.index(turn % TILES_IN_FLIGHT))
        turn += 1
        notice = receive(call.notices, turn)


@gluon.jit
def _crossing_bytes(call: _Call, notice: gl.tuple, TILING: gl.constexpr) -> gl.tensor:
    """That a tile's epilogue puts on an emulated link."""
    rows = gl.to_tensor(0)
    if call.link is not None:
        for first in gl.static_range(0, TILING.block_m, 32):
            real = first + lane() < notice[0]
            codes = load_codes(call.tables, notice[1] + first + lane(), real)
            rows += count_lanes(real & row_targets(call.exchange, call.tables, call.combine, codes, call.top_k)[1])
    return rows * gl.minimum(TILING.block_n, call.tables.hidden_vectors * 8 - notice[2]) * 2


@gluon.jit
def _signaller(call: _Call, TILING: gl.constexpr) -> None:
    """Counts each tile once its rows have landed, so that no consumer waits for a fence or the link."""
    exchange, abort_flag, turn = call.exchange, call.abort_flag, gl.to_tensor(0)
    finish_entry(exchange, abort_flag, begin_entry(exchange, abort_flag), turn, turn, call.entry)
    notice = peek(call.notices, turn)
    while notice[0] > 0:
        size_bytes = _crossing_bytes(call, notice, TILING)
        mbarrier.wait(call.pushed.index(turn % TILES_IN_FLIGHT), turn // TILES_IN_FLIGHT & 1)
        if ends_tile(exchange, from_word(notice[3])):
            booking = book_link(exchange, call.link, size_bytes)
            fence_release()
            if wait_for_link(call.link, booking, abort_flag, exchange.rank):
                begin_add(call.tables, PANELS + 2 * (notice[2] // PANEL_COLUMNS), notice[0])
        release(call.notices, turn)
        turn += 1
        notice = peek(call.notices, turn)
    leave(call.tables, _LEAVING)


@gluon.jit
def _adder(call: _Call, joins: gl.tensor, TILING: gl.constexpr) -> None:
    if joins:
        sums = Sums(call.exchange, call.abort_flag, call.tables, call.top_k)
        add_panels(sums, call.combine, call.link, read_entry(call.entry), TILING)
    leave(call.tables, _LEAVING)
    record_end(call.trace)


@gluon.jit
def _spare_warps(call: _Call, TILING: gl.constexpr) -> None:
    _adder(call, gl.to_tensor(True), TILING)


@gluon.jit
def _consumer(call: _Call, CONSUMER: gl.constexpr, TILING: gl.constexpr) -> None:
    if TILING.block_m > CONSUMER * CONSUMER_ROWS:
        _push_tiles(call, CONSUMER, TILING)
    _adder(call, call.rejoin != 0, TILING)


@gluon.jit
def gemm_combine_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, tables: Tables, combine: Combine,
    top_k: gl.tensor, rejoin: gl.tensor, last_wave: LastWave, trace: Trace | None, a: tma.tensor_descriptor,
    a_bands: tma.tensor_descriptor, weight: tma.tensor_descriptor, EXPERT_LANES: gl.constexpr, TILING: gl.constexpr,
) -> None:  # fmt: skip
    consumers: gl.constexpr = TILING.block_m // CONSUMER_ROWS
    call = _Call(
        exchange, abort_flag, link, tables, combine, top_k, rejoin, last_wave, trace, make_channel(1, 1),
        make_channel(TILES_IN_FLIGHT, consumers + 1), make_barriers(TILES_IN_FLIGHT, consumers),
        allocate_pipeline(a, weight, TILING),
    )  # fmt: skip
    init_pipeline(call.pipeline, TILING)
    gl.warp_specialize(
        [
            (_consumer, (call, 0, TILING)),
            (_consumer, (call, 1, TILING)),
            (_spare_warps, (call, TILING)),
            (_loader, (call, a, a_bands, weight, EXPERT_LANES, TILING)),
            (_signaller, (call, TILING)),
        ],
        [4, 2, 1, 1],
        [TILING.consumer_registers, TILING.spare_registers, TILING.spare_registers, TILING.spare_registers],
    )
