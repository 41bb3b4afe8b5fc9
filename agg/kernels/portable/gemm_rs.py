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
    CtaRoles,
    Setup,
    begin_claim,
    claim,
    count,
    leave,
    next_epoch,
    release_peers,
    wait_for_readers,
)
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.instructions import device_function, loop_bound, narrow
from agg.kernels.protocol.signals import finish_add
from agg.kernels.protocol.tile_flags import TileFlags, acquire_tile, flag_address, release_tile
from agg.kernels.protocol.tile_order import swizzle
from agg.kernels.protocol.trace_events import (
    COMPUTING,
    COPYING,
    DONE,
    PER_STRIP,
    SUMMING,
    WAITING,
    Trace,
    record_event,
)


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
    call: Call,
    grid: Grid,
    partials: Partials,
    flags: TileFlags,
    trace_events: tl.tensor | None,
    CONST: tl.constexpr,
) -> None:
    """A tile is released after the next one's sum, by when its store has drained; the last ones at once."""
    tiles = tl.where(wait_for_readers(call), grid.blocks * grid.columns * call.world, 0)
    tile, unreleased = claim(call, NEXT_TILE), tl.full((), 0, tl.int64)
    while tile < tiles:
        for _ in range(TILES_PER_DRAIN):
            if tile < tiles:
                record_event(trace_events, tl.num_programs(0) + tile, COMPUTING)
                owner, flag = tile % call.world, flag_address(call, flags, tile)
                block, column_block = swizzle(tile // call.world, grid.blocks, grid.columns, grid.group)
                row, column = block * CONST.block_m, column_block * CONST.block_n
                a_row = owner * call.rows_per_rank + row
                accumulator = _multiply_tile(partials, a_row, column, CONST)
                if unreleased != 0:
                    release_tile(call, unreleased, CONST.tma)
                next_claim = begin_claim(call, NEXT_TILE)
                _store_tile(partials, (owner + call.world - call.rank) % call.world, row, column, accumulator)
                unreleased, tile = flag, finish_add(next_claim)
                if tile + tl.num_programs(0) >= tiles:
                    release_tile(call, unreleased, CONST.tma)
                    unreleased *= 0


@device_function
def _multiply_tile(partials: Partials, row: tl.tensor, column: tl.tensor, CONST: tl.constexpr) -> tl.tensor:
    accumulator = tl.full((CONST.block_m, CONST.block_n), 0, tl.float32)
    for step in range(0, loop_bound(partials.k), CONST.block_k):
        accumulator = multiply_step(
            partials.a.load([row, step]), partials.weight, column, step, accumulator, CONST.transposed, False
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
    call: Call,
    grid: Grid,
    sums: Sums,
    link: EmulatedLink | None,
    flags: TileFlags,
    activity: tl.tensor,
    trace_events: tl.tensor | None,
    CONST: tl.constexpr,
) -> tl.tensor:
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
        row = block * CONST.block_m + strip % STRIPS * (CONST.block_m // STRIPS)
        next_claim = begin_claim(call, NEXT_CHUNK)
        healthy = reduce_strip(sums, link, call.abort_flag, healthy, row, column_block * CONST.block_n, CONST)
        strip = finish_add(next_claim)
    return healthy


@triton.jit
def gemm_reduce_scatter_kernel(
    setup: Setup, roles: CtaRoles, grid: Grid, flags: TileFlags, sums: Sums, link: EmulatedLink | None,
    trace: Trace, a_tiles: tl.tensor_descriptor, weight_tiles: tl.tensor_descriptor,
    slot_tiles: tl.tensor_descriptor, k: tl.tensor, CONST: tl.constexpr,
) -> None:  # fmt: skip
    record_event(trace.events, tl.program_id(0), WAITING)
    call = Call(*setup, next_epoch(setup))
    # The first tickets compute: here they are the producers.
    computes = claim(call, TICKETS) < tl.num_programs(0) - roles.comm_ctas
    count(call, tl.where(computes, COMPUTE_ROLE, INTRA_ROLE), 1)
    if computes:
        _compute_partials(call, grid, Partials(a_tiles, weight_tiles, slot_tiles, k), flags, trace.events, CONST)
    if (computes == 0) | (roles.rejoin != 0):
        if _reduce_strips(call, grid, sums, link, flags, tl.where(computes, SUMMING, COPYING), trace.events, CONST):
            release_peers(call, tl.where(roles.rejoin != 0, tl.num_programs(0), roles.comm_ctas))
    record_event(trace.events, trace.end_slot + tl.program_id(0), DONE)
    leave(call, 0)
