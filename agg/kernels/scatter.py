"""The persistent kernel of GEMM + reduce-scatter.

All ranks take the tiles in one order, a row block of every rank's rows at a time. A tile's partial sums are thus
ready everywhere at about the same moment, and its owner adds them up in one pass.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from agg.kernels.flags import finish_add, make_alarm
from agg.kernels.instructions import cdiv, device_function, loop_bound, narrow
from agg.kernels.marks import COMPUTING, COPYING, DONE, PER_STRIP, SUMMING, WAITING, mark
from agg.kernels.operands import TILES_PER_DRAIN, halves, multiply_step
from agg.kernels.order import locate
from agg.kernels.pacing import Pace
from agg.kernels.protocol import (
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
from agg.kernels.reduce import STRIPS, Sums, reduce_strip
from agg.kernels.tile_flags import TileFlags, acquire_tile, flag_address, release_tile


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
    call: Call, grid: Grid, partials: Partials, flags: TileFlags, marks: tl.tensor | None,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    """A tile is released after the next one's sum, by when its store has drained; the last ones at once."""
    tiles = tl.where(wait_for_readers(call), grid.blocks * grid.columns * call.world, 0)
    tile, unreleased = claim(call, NEXT_TILE), tl.full((), 0, tl.int64)
    while tile < tiles:
        for _ in range(TILES_PER_DRAIN):
            if tile < tiles:
                mark(marks, tl.num_programs(0) + tile, COMPUTING)
                owner, flag = tile % call.world, flag_address(call, flags, tile)
                block, column_block = locate(tile // call.world, grid.blocks, grid.columns, grid.group)
                row, column = block * BLOCK_M, column_block * BLOCK_N
                a_row = owner * call.rows_per_rank + row
                total = _multiply_tile(partials, a_row, column, BLOCK_M, BLOCK_N, BLOCK_K, TRANSPOSED)
                if unreleased != 0:
                    release_tile(call, unreleased, TMA)
                next_claim = begin_claim(call, NEXT_TILE)
                _store_tile(partials, (owner + call.world - call.rank) % call.world, row, column, total)
                unreleased, tile = flag, finish_add(next_claim)
                if tile + tl.num_programs(0) >= tiles:
                    release_tile(call, unreleased, TMA)
                    unreleased *= 0


@device_function
def _multiply_tile(
    partials: Partials, row: tl.tensor, column: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for step in range(0, loop_bound(partials.k), BLOCK_K):
        total = multiply_step(partials.a.load([row, step]), partials.weight, column, step, total, TRANSPOSED, False)
    return total


@device_function
def _store_tile(partials: Partials, slot: tl.tensor, row: tl.tensor, column: tl.tensor, total: tl.tensor) -> None:
    left, right = halves(narrow(total, partials.slots.dtype))
    partials.slots.store([slot, row, column], tl.reshape(left, partials.slots.block_shape))
    partials.slots.store([slot, row, column + left.shape[1]], tl.reshape(right, partials.slots.block_shape))


@device_function
def _reduce_strips(
    call: Call, grid: Grid, sums: Sums, pace: Pace, flags: TileFlags, activity: tl.tensor,
    marks: tl.tensor | None, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LOAD_STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """After an alarm it goes on, to poison the rest, and returns False."""
    cells = grid.blocks * grid.columns
    healthy = tl.full((), True, tl.int1)
    strip = claim(call, NEXT_CHUNK)
    while strip < cells * STRIPS:
        slot = tl.num_programs(0) + cells * call.world + strip * PER_STRIP
        mark(marks, slot, WAITING)
        if healthy:
            healthy = acquire_tile(call, flags, strip // STRIPS)
        mark(marks, slot + 1, activity)
        block, column_block = locate(strip // STRIPS, grid.blocks, grid.columns, grid.group)
        row = block * BLOCK_M + strip % STRIPS * (BLOCK_M // STRIPS)
        next_claim = begin_claim(call, NEXT_CHUNK)
        healthy = reduce_strip(
            sums, pace, call.alarm, healthy, row, column_block * BLOCK_N, BLOCK_M // STRIPS, BLOCK_N, LOAD_STAGES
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
    comm_ctas: tl.tensor, rejoin: tl.tensor, marks: tl.tensor | None, end_slot: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr, TMA: tl.constexpr, LOAD_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    mark(marks, tl.program_id(0), WAITING)
    alarm = make_alarm(raised, report, timeout_ms)
    call = Call(
        None, *enter(state, inbox, outbox, None, alarm, rank, world, rows_per_rank, rows_per_rank, world * 0)
    )
    grid = Grid(cdiv(rows_per_rank, BLOCK_M), cdiv(n_vectors * 8, BLOCK_N), group)
    flags = TileFlags(tile_inbox, tile_outbox)
    # The first tickets compute: here they are the producers.
    computes = claim(call, TICKETS) < tl.num_programs(0) - comm_ctas
    count(call, tl.where(computes, COMPUTE_ROLE, INTRA_ROLE), 1)
    if computes:
        partials = Partials(a_tiles, weight_tiles, slot_tiles, k)
        _compute_partials(call, grid, partials, flags, marks, BLOCK_M, BLOCK_N, BLOCK_K, TRANSPOSED, TMA)
    if (computes == 0) | (rejoin != 0):
        slot_bytes = rows_per_rank.to(tl.int64) * n_vectors * 16
        sums = Sums(sources, slot_bytes, rank, world, out, rows_per_rank, n_vectors * 8)
        pace, activity = Pace(free_at_ns, ns_per_byte), tl.where(computes, SUMMING, COPYING)
        if _reduce_strips(call, grid, sums, pace, flags, activity, marks, BLOCK_M, BLOCK_N, LOAD_STAGES):
            release_peers(call, tl.where(rejoin != 0, tl.num_programs(0), comm_ctas))
    mark(marks, end_slot + tl.program_id(0), DONE)
    leave(call, 0)
