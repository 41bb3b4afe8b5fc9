"""The persistent kernel of GEMM + reduce-scatter.

All ranks take the tiles in one order, a row block of every rank's rows at a time. A tile's partial sums are thus
ready everywhere at about the same moment, and its owner adds them up in one pass.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from agg.kernels.portable.reduce_role import STRIPS, Sums, reduce_strip
from agg.kernels.portable.tile_steps import TILES_PER_DRAIN, multiply_step, subtiles
from agg.kernels.protocol.call import (
    COMPUTE_ROLE,
    INTRA_ROLE,
    NEXT_CHUNK,
    NEXT_TILE,
    TICKETS,
    Call,
    begin_claim,
    claim,
    count,
    enter,
    leave,
    release_peers,
    wait_for_readers,
)
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.instructions import cdiv, device_function, loop_bound, narrow
from agg.kernels.protocol.signals import finish_add, make_abort_flag
from agg.kernels.protocol.tile_flags import TileFlags, acquire_tile, flag_address, release_tile
from agg.kernels.protocol.tile_order import swizzle
from agg.kernels.protocol.trace_events import COMPUTING, COPYING, DONE, PER_STRIP, SUMMING, WAITING, record_event


class Grid(NamedTuple):
    """The tiles of one rank's rows. A cell is one of them, by its number."""

    blocks: tl.tensor
    columns: tl.tensor
    group: tl.tensor  # row blocks that go together, from every rank


class Partials(NamedTuple):
    a: tl.tensor_descriptor
    weight: tl.tensor_descriptor
    slots: tl.tensor_descriptor  # slot s holds the rows of rank + s
    k: tl.tensor


@device_function
def _compute_partials(
    call: Call, grid: Grid, partials: Partials, flags: TileFlags, trace_events: tl.tensor | None,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    """A tile is released after the next one's sum, by when its store has drained; the last ones at once."""
    tiles = tl.where(wait_for_readers(call), grid.blocks * grid.columns * call.world, 0)
    tile, unreleased = claim(call, NEXT_TILE), tl.full((), 0, tl.int64)
    while tile < tiles:
        for _ in range(TILES_PER_DRAIN):
            if tile < tiles:
                record_event(trace_events, tl.num_programs(0) + tile, COMPUTING)
                owner, flag = tile % call.world, flag_address(call, flags, tile)
                block, column_block = swizzle(tile // call.world, grid.blocks, grid.columns, grid.group)
                row, column = block * BLOCK_M, column_block * BLOCK_N
                a_row = owner * call.rows_per_rank + row
                accumulator = _multiply_tile(partials, a_row, column, BLOCK_M, BLOCK_N, BLOCK_K, TRANSPOSED)
                if unreleased != 0:
                    release_tile(call, unreleased, TMA)
                next_claim = begin_claim(call, NEXT_TILE)
                _store_tile(partials, (owner + call.world - call.rank) % call.world, row, column, accumulator)
                unreleased, tile = flag, finish_add(next_claim)
                if tile + tl.num_programs(0) >= tiles:
                    release_tile(call, unreleased, TMA)
                    unreleased *= 0


@device_function
def _multiply_tile(
    partials: Partials, row: tl.tensor, column: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    accumulator = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for step in range(0, loop_bound(partials.k), BLOCK_K):
        accumulator = multiply_step(
            partials.a.load([row, step]), partials.weight, column, step, accumulator, TRANSPOSED, False
        )
    return accumulator


@device_function
def _store_tile(
    partials: Partials, slot: tl.tensor, row: tl.tensor, column: tl.tensor, accumulator: tl.tensor
) -> None:
    left, right = subtiles(narrow(accumulator, partials.slots.dtype))
    partials.slots.store([slot, row, column], tl.reshape(left, partials.slots.block_shape))
    partials.slots.store([slot, row, column + left.shape[1]], tl.reshape(right, partials.slots.block_shape))


@device_function
def _reduce_strips(
    call: Call, grid: Grid, sums: Sums, link: EmulatedLink, flags: TileFlags, activity: tl.tensor,
    trace_events: tl.tensor | None, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LOAD_STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """After an abort it goes on, to poison the rest, and returns False."""
    cells = grid.blocks * grid.columns
    healthy = tl.full((), True, tl.int1)
    strip = claim(call, NEXT_CHUNK)
    while strip < cells * STRIPS:
        slot = tl.num_programs(0) + cells * call.world + strip * PER_STRIP
        record_event(trace_events, slot, WAITING)
        if healthy:
            healthy = acquire_tile(call, flags, strip // STRIPS)
        record_event(trace_events, slot + 1, activity)
        block, column_block = swizzle(strip // STRIPS, grid.blocks, grid.columns, grid.group)
        row = block * BLOCK_M + strip % STRIPS * (BLOCK_M // STRIPS)
        next_claim = begin_claim(call, NEXT_CHUNK)
        healthy = reduce_strip(
            sums,
            link,
            call.abort_flag,
            healthy,
            row,
            column_block * BLOCK_N,
            BLOCK_M // STRIPS,
            BLOCK_N,
            LOAD_STAGES,
        )
        strip = finish_add(next_claim)
    return healthy


_SIZES = [
    "timeout_ms", "rank", "world", "rows_per_rank", "k", "n_vectors", "group", "comm_ctas", "rejoin", "end_slot",
]  # fmt: skip


@triton.jit(do_not_specialize=_SIZES)
def gemm_reduce_scatter_kernel(
    state: tl.tensor, inbox: tl.tensor, outbox: tl.tensor,
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor,
    free_at_ns: tl.tensor, ns_per_byte: tl.tensor,
    rank: tl.tensor, world: tl.tensor, rows_per_rank: tl.tensor,
    tile_inbox: tl.tensor, tile_outbox: tl.tensor, sources: tl.tensor,
    a_tiles: tl.tensor_descriptor, weight_tiles: tl.tensor_descriptor, slot_tiles: tl.tensor_descriptor,
    k: tl.tensor, out: tl.tensor, n_vectors: tl.tensor, group: tl.tensor,
    comm_ctas: tl.tensor, rejoin: tl.tensor, trace_events: tl.tensor | None, end_slot: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr, TMA: tl.constexpr, LOAD_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    record_event(trace_events, tl.program_id(0), WAITING)
    abort_flag = make_abort_flag(raised, report, timeout_ms)
    call = Call(
        None, *enter(state, inbox, outbox, None, abort_flag, rank, world, rows_per_rank, rows_per_rank, world * 0)
    )
    grid = Grid(cdiv(rows_per_rank, BLOCK_M), cdiv(n_vectors * 8, BLOCK_N), group)
    flags = TileFlags(tile_inbox, tile_outbox)
    # The first tickets compute: here they are the producers.
    computes = claim(call, TICKETS) < tl.num_programs(0) - comm_ctas
    count(call, tl.where(computes, COMPUTE_ROLE, INTRA_ROLE), 1)
    if computes:
        partials = Partials(a_tiles, weight_tiles, slot_tiles, k)
        _compute_partials(call, grid, partials, flags, trace_events, BLOCK_M, BLOCK_N, BLOCK_K, TRANSPOSED, TMA)
    if (computes == 0) | (rejoin != 0):
        slot_bytes = rows_per_rank.to(tl.int64) * n_vectors * 16
        sums = Sums(sources, slot_bytes, rank, world, out, rows_per_rank, n_vectors * 8)
        link, activity = EmulatedLink(free_at_ns, ns_per_byte), tl.where(computes, SUMMING, COPYING)
        if _reduce_strips(call, grid, sums, link, flags, activity, trace_events, BLOCK_M, BLOCK_N, LOAD_STAGES):
            release_peers(call, tl.where(rejoin != 0, tl.num_programs(0), comm_ctas))
    record_event(trace_events, end_slot + tl.program_id(0), DONE)
    leave(call, 0)
