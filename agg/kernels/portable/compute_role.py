"""The compute role: multiply output tiles in the order that their rows arrive."""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.portable.fp8 import (
    BANK_DEPTH,
    BANKED,
    PLAIN,
    PROMOTED,
    PROMOTED_SUBTILES,
    Scales,
    banked_steps,
    column_scales,
    promoted_subtile_steps,
    row_scales,
    withdraw,
)
from agg.kernels.portable.split_k import STRIPS, SplitK, add_parts, part_start, store_part
from agg.kernels.portable.tile_steps import TILES_PER_DRAIN, multiply_step, subtiles
from agg.kernels.protocol.call import (
    NEXT_TILE,
    Call,
    acquire_parts,
    acquire_rows,
    begin_claim,
    claim,
    first_chunk_event,
    pulled_chunks,
    release_part,
    wait_for_wave,
)
from agg.kernels.protocol.instructions import cdiv, device_function, loop_bound, narrow
from agg.kernels.protocol.inter_node import arriving_block
from agg.kernels.protocol.signals import finish_add
from agg.kernels.protocol.tile_order import swizzle
from agg.kernels.protocol.trace_events import (
    ALIGNING,
    COMPUTING,
    PER_CHUNK,
    PER_TILE,
    SUMMING,
    WAITING,
    record_event,
)


class Tiling(NamedTuple):
    """The output, and the order in which its tiles are taken."""

    out: tl.tensor
    n_vectors: tl.tensor  # a row's 16-byte vectors, which tells the compiler its alignment
    group_m: tl.tensor
    lockstep: tl.tensor  # 0 or 1
    split_k: SplitK


class Product(NamedTuple):
    shard: tl.tensor_descriptor
    gathered: tl.tensor_descriptor
    weight: tl.tensor_descriptor
    out_tiles: tl.tensor_descriptor
    out: tl.tensor
    n: tl.tensor
    k: tl.tensor
    segment_depth: tl.tensor  # the columns of A in one segment
    group_m: tl.tensor
    scales: Scales | None


@device_function
def multiply_tile(
    call: Call,
    product: Product,
    row: tl.tensor,
    column: tl.tensor,
    depth: tl.tensor,
    end: tl.tensor,
    all_arrived: tl.tensor,
    trace_events: tl.tensor | None,
    slot: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tuple:
    """A tile's sum from `depth` to `end` along K, following its rows as they arrive; NaN if they never do.

    Also returns `all_arrived`, brought up to date: once it holds, no tile need poll.
    """
    end_row = tl.minimum(row + CONST.block_m, call.world * call.rows_per_rank)
    own_row = call.rank * call.rows_per_rank
    own_rows = tl.maximum(0, tl.minimum(end_row, own_row + call.rows_per_rank) - tl.maximum(row, own_row))
    rows = end_row - row - own_rows
    # Rows wholly in the own shard are read in place, so they need not wait to be staged.
    own = rows == 0
    if own:
        a, a_row = product.shard, row - own_row
    else:
        a, a_row = product.gathered, row
    accumulator = tl.full((CONST.block_m, CONST.block_n), 0, tl.float32)
    if product.scales is not None:
        # Loaded before the steps, which hide their latency.
        by_row = tl.full((CONST.block_m,), 0, tl.float32)
        by_column = column_scales(product.scales, column, product.n, CONST.block_n)
    if CONST.accumulation == BANKED:
        bank = tl.full((CONST.block_m, CONST.block_n // 2), 0, tl.uint32)
    healthy = tl.full((), True, tl.int1)
    while healthy & (depth < end):
        stop = end
        if (own | all_arrived) == 0:
            record_event(trace_events, slot, WAITING)
            arrived = acquire_rows(
                call, row // CONST.block_m, rows, depth // product.segment_depth, CONST.block_m, CONST.tma
            )
            all_arrived = arrived > call.segments
            stop = tl.minimum(end, tl.minimum(arrived, call.segments) * product.segment_depth)
            healthy = stop > depth
        record_event(trace_events, slot + 1, COMPUTING)
        if product.scales is not None:
            by_row = row_scales(call, product.scales, row, CONST.block_m)
        if CONST.accumulation == PROMOTED_SUBTILES:
            accumulator = promoted_subtile_steps(a, a_row, product.weight, column, depth, stop, accumulator)
        elif CONST.accumulation == BANKED:
            accumulator, bank = banked_steps(a, a_row, product.weight, column, depth, stop, accumulator, bank)
        else:
            for step in range(loop_bound(depth), loop_bound(stop), CONST.block_k):
                rows_step = a.load([a_row, step])
                accumulator = multiply_step(
                    rows_step,
                    product.weight,
                    column,
                    step,
                    accumulator,
                    CONST.transposed,
                    CONST.accumulation == PROMOTED,
                )
        depth, slot = stop, slot + 2
    if CONST.accumulation == BANKED:
        if end > BANK_DEPTH:
            accumulator = withdraw(accumulator, bank)
    # Poisoned here and not through the initial sum, which would make ptxas serialise wgmma.
    if product.scales is not None:
        accumulator = accumulator * by_column[None, :] * tl.where(healthy, by_row, float("nan"))[:, None]
    else:
        accumulator = tl.where(healthy, accumulator, float("nan"))
    return accumulator, all_arrived


@device_function
def _tile_coordinates(call: Call, product: Product, tile: tl.tensor, CONST: tl.constexpr) -> tl.tuple:
    """A tile's first row and column. The own shard's tiles come first; the rest go round as the copy does."""
    row_blocks, column_blocks = cdiv(call.world * call.rows_per_rank, CONST.block_m), cdiv(product.n, CONST.block_n)
    first_block = cdiv(call.rank * call.rows_per_rank, CONST.block_m)
    blocks = tl.maximum(0, (call.rank + 1) * call.rows_per_rank // CONST.block_m - first_block)
    if tile >= blocks * column_blocks:
        tile, first_block, blocks = tile - blocks * column_blocks, first_block + blocks, row_blocks - blocks
    block, column_block = swizzle(tile, blocks, column_blocks, product.group_m)
    block += first_block
    if call.network is not None:
        block = arriving_block(call, block - cdiv(call.rank * call.rows_per_rank, CONST.block_m), CONST.block_m)
    return tl.where(block < row_blocks, block, block - row_blocks) * CONST.block_m, column_block * CONST.block_n


@device_function
def _store_tile(product: Product, row: tl.tensor, column: tl.tensor, accumulator: tl.tensor) -> None:
    left, right = subtiles(accumulator)
    product.out_tiles.store([row, column], narrow(left, product.out.dtype.element_ty))
    product.out_tiles.store([row, column + accumulator.shape[1] // 2], narrow(right, product.out.dtype.element_ty))


@device_function
def compute_tiles(
    call: Call,
    product: Product,
    split_k: SplitK,
    lockstep: tl.tensor,
    rejoins: tl.tensor,
    trace_events: tl.tensor | None,
    CONST: tl.constexpr,
) -> None:
    """Claims whole tiles; then the split-K tiles' parts, in the order that K arrives; then their strips to sum."""
    whole = cdiv(call.world * call.rows_per_rank, CONST.block_m) * cdiv(product.n, CONST.block_n) - split_k.tiles
    first_strip = whole + split_k.tiles * split_k.parts
    first_slot = first_chunk_event(call) + pulled_chunks(call) * PER_CHUNK
    all_arrived = tl.full((), False, tl.int1)
    if lockstep & rejoins:
        wait_for_wave(call, 0, whole)
    item = claim(call, NEXT_TILE)
    while item < first_strip:
        # FP8 has no registers to spare for what would be hoisted.
        for _ in tl.range(TILES_PER_DRAIN, disable_licm=CONST.accumulation != PLAIN):
            if item < first_strip:
                item, all_arrived = _compute_item(
                    call,
                    product,
                    split_k,
                    whole,
                    item,
                    all_arrived,
                    lockstep,
                    trace_events,
                    first_slot + item * PER_TILE,
                    CONST,
                )
    while item < first_strip + split_k.tiles * STRIPS:
        _sum_strip(
            call, product, split_k, whole, item - first_strip, trace_events, first_slot + item * PER_TILE, CONST
        )
        item = claim(call, NEXT_TILE)


@device_function
def _compute_item(
    call: Call,
    product: Product,
    split_k: SplitK,
    whole: tl.tensor,
    item: tl.tensor,
    all_arrived: tl.tensor,
    lockstep: tl.tensor,
    trace_events: tl.tensor | None,
    slot: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tuple:
    """A whole tile or one part of a split-K one. Returns the next item, claimed while this one is stored."""
    tile, part, depth, end = item, item * 0, item * 0, product.k
    if item >= whole:
        tile, part = whole + (item - whole) % split_k.tiles, (item - whole) // split_k.tiles
        depth, end = (
            part_start(split_k, part, product.k, CONST.block_k),
            part_start(split_k, part + 1, product.k, CONST.block_k),
        )
    row, column = _tile_coordinates(call, product, tile, CONST)
    accumulator, all_arrived = multiply_tile(
        call, product, row, column, depth, end, all_arrived, trace_events, slot, CONST
    )
    if lockstep & (item < whole):
        record_event(trace_events, slot + PER_TILE - 2, ALIGNING)
        wait_for_wave(call, 1, whole)
        record_event(trace_events, slot + PER_TILE - 1, COMPUTING)
    next_claim = begin_claim(call, NEXT_TILE)
    if item < whole:
        _store_tile(product, row, column, accumulator)
    else:
        store_part(split_k, tile - whole, part, accumulator)
        release_part(call, tile - whole)
    return finish_add(next_claim), all_arrived


@device_function
def _sum_strip(
    call: Call,
    product: Product,
    split_k: SplitK,
    whole: tl.tensor,
    strip: tl.tensor,
    trace_events: tl.tensor | None,
    slot: tl.tensor,
    CONST: tl.constexpr,
) -> None:
    split_tile, top = strip // STRIPS, strip % STRIPS * (CONST.block_m // STRIPS)
    row, column = _tile_coordinates(call, product, whole + split_tile, CONST)
    record_event(trace_events, slot, SUMMING)
    stored = acquire_parts(call, split_tile, split_k.parts)
    accumulator = tl.where(stored, add_parts(split_k, split_tile, top, CONST.block_m, CONST.block_n), float("nan"))
    rows = (row + top + tl.arange(0, CONST.block_m // STRIPS))[:, None]
    columns = (column + tl.arange(0, CONST.block_n))[None, :]
    inside = (rows < call.world * call.rows_per_rank) & (columns < product.n)
    tl.store(
        product.out + rows.to(tl.int64) * product.n + columns,
        narrow(accumulator, product.out.dtype.element_ty),
        inside,
    )
