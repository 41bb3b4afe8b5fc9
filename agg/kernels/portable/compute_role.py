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
    promote_last,
    promoted_subtile_steps,
    row_scales,
    withdraw,
)
from agg.kernels.portable.split_k import STRIPS, SplitK, add_parts, part_start, store_part
from agg.kernels.portable.tile_steps import TILES_PER_DRAIN, multiply_step, subtiles
from agg.kernels.protocol.arrivals import acquire_rows
from agg.kernels.protocol.call import (
    Call,
    CtaRoles,
    acquire_parts,
    begin_claim,
    claim,
    end_tiles,
    release_part,
    wait_for_wave,
)
from agg.kernels.protocol.exchange import NEXT_TILE, PIECE_VECTORS
from agg.kernels.protocol.instructions import cdiv, device_function, fence_proxy_async, loop_bound, narrow
from agg.kernels.protocol.inter_node import arriving_block
from agg.kernels.protocol.signals import finish_add
from agg.kernels.protocol.tile_order import swizzle
from agg.kernels.protocol.trace_events import (
    ALIGNING,
    COMPUTING,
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
    m: tl.tensor
    n: tl.tensor
    row_vectors: tl.tensor  # of A, 16 bytes each
    stride_vectors: tl.tensor  # a tile that follows its rows goes on by whole chunks of this width
    group_m: tl.tensor
    scales: Scales | None


@device_function
def _depth_of(product: Product, vectors: tl.tensor) -> tl.tensor:
    return vectors * (128 // product.shard.dtype.primitive_bitwidth)


@device_function
def _follow_rows(
    call: Call, product: Product, row: tl.tensor, end_row: tl.tensor, present: tl.tensor, depth: tl.tensor,
    TMA: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Wait for the rows at `depth`. Returns how many segments are there, and the depth up to which to multiply."""
    stride, segments = product.stride_vectors // PIECE_VECTORS, cdiv(product.row_vectors, PIECE_VECTORS)
    stride_depth = _depth_of(product, product.stride_vectors)
    wanted = tl.minimum((depth // stride_depth + 1) * stride, segments)
    present = acquire_rows(call, row, end_row, present, wanted, product.row_vectors)
    # TMA reads through another proxy, which an acquire alone does not order.
    if TMA:
        fence_proxy_async()
    return present, tl.where(present < segments, present // stride, cdiv(segments, stride)) * stride_depth


@device_function
def multiply_tile(
    call: Call, product: Product, row: tl.tensor, column: tl.tensor, depth: tl.tensor, end: tl.tensor,
    trace_events: tl.tensor | None, slot: tl.tensor, CONST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile's sum from `depth` to `end` along K, following its rows as they arrive; NaN if they never do."""
    end_row = tl.minimum(row + CONST.block_m, product.m)
    own_row, present = call.exchange.rank * call.exchange.rows_per_rank, row * 0
    # Rows wholly in the own shard are read in place, with no wait.
    own = (row >= own_row) & (end_row <= own_row + call.exchange.rows_per_rank)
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
    if CONST.accumulation == PROMOTED_SUBTILES:
        begun = tl.full((CONST.block_m, CONST.block_n // 2), 0, tl.float32)
    healthy = tl.full((), True, tl.int1)
    while healthy & (depth < end):
        stop = end
        if own == 0:
            record_event(trace_events, slot, WAITING)
            present, stop = _follow_rows(call, product, row, end_row, present, depth, CONST.tma)
            stop = tl.minimum(stop, end)
            healthy = stop > depth
        record_event(trace_events, slot + 1, COMPUTING)
        if product.scales is not None:
            by_row = row_scales(call.exchange, product.scales, product.row_vectors, row, CONST.block_m)
        if CONST.accumulation == PROMOTED_SUBTILES:
            accumulator, begun = promoted_subtile_steps(
                a, a_row, product.weight, column, depth, stop, accumulator, begun
            )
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
    if CONST.accumulation == PROMOTED_SUBTILES:
        accumulator = promote_last(accumulator, begun, end, CONST.block_k)
    # Poisoned here and not through the initial sum, which would make ptxas serialise wgmma.
    if product.scales is not None:
        accumulator = accumulator * by_column[None, :] * tl.where(healthy, by_row, float("nan"))[:, None]
    else:
        accumulator = tl.where(healthy, accumulator, float("nan"))
    return accumulator


@device_function
def _tile_coordinates(call: Call, product: Product, tile: tl.tensor, CONST: tl.constexpr) -> tl.tuple:
    """A tile's first row and column. The own shard's tiles come first; the rest go round as they arrive."""
    row_blocks, column_blocks = cdiv(product.m, CONST.block_m), cdiv(product.n, CONST.block_n)
    first_block = cdiv(call.exchange.rank * call.exchange.rows_per_rank, CONST.block_m)
    blocks = tl.maximum(0, (call.exchange.rank + 1) * call.exchange.rows_per_rank // CONST.block_m - first_block)
    if tile >= blocks * column_blocks:
        tile, first_block, blocks = tile - blocks * column_blocks, first_block + blocks, row_blocks - blocks
    block, column_block = swizzle(tile, blocks, column_blocks, product.group_m)
    block += first_block
    if call.network is not None:
        turn = block - cdiv(call.exchange.rank * call.exchange.rows_per_rank, CONST.block_m)
        block = arriving_block(call.exchange, call.network.local_world, turn, CONST.block_m)
    return tl.where(block < row_blocks, block, block - row_blocks) * CONST.block_m, column_block * CONST.block_n


@device_function
def _store_tile(
    product: Product, row: tl.tensor, column: tl.tensor, accumulator: tl.tensor, CONST: tl.constexpr
) -> None:
    halves = subtiles(accumulator)
    for half in tl.static_range(2):
        values, left = narrow(halves[half], product.out.dtype.element_ty), column + half * (CONST.block_n // 2)
        if CONST.transposed_out:
            product.out_tiles.store([left, row], tl.trans(values))
        else:
            product.out_tiles.store([row, left], values)


@device_function
def compute_tiles(
    call: Call, roles: CtaRoles, product: Product, split_k: SplitK, lockstep: tl.tensor,
    trace_events: tl.tensor | None, first_slot: tl.tensor, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """Claims whole tiles; then the split-K tiles' parts, in the order that K arrives; then their strips to sum."""
    whole = cdiv(product.m, CONST.block_m) * cdiv(product.n, CONST.block_n) - split_k.tiles
    first_strip = whole + split_k.tiles * split_k.parts
    if lockstep & (call.ticket < roles.comm_ctas):
        wait_for_wave(call, 0, whole)
    item = claim(call, NEXT_TILE)
    while item < first_strip:
        # FP8 has no registers to spare for what would be hoisted.
        for _ in tl.range(TILES_PER_DRAIN, disable_licm=CONST.accumulation != PLAIN):
            if item < first_strip:
                slot = first_slot + item * PER_TILE
                item = _compute_item(call, product, split_k, whole, item, lockstep, trace_events, slot, CONST)
    while item < first_strip + split_k.tiles * STRIPS:
        _sum_strip(
            call, product, split_k, whole, item - first_strip, trace_events, first_slot + item * PER_TILE, CONST
        )
        item = claim(call, NEXT_TILE)
    ctas = tl.num_programs(0) - tl.where(roles.rejoin != 0, 0, roles.comm_ctas)
    end_tiles(call, item, first_strip + split_k.tiles * STRIPS, ctas, split_k.tiles)


@device_function
def _compute_item(
    call: Call, product: Product, split_k: SplitK, whole: tl.tensor, item: tl.tensor, lockstep: tl.tensor,
    trace_events: tl.tensor | None, slot: tl.tensor, CONST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A whole tile or one part of a split-K one. Returns the next item, claimed while this one is stored."""
    k = _depth_of(product, product.row_vectors)
    tile, part, depth, end = item, item * 0, item * 0, k
    if item >= whole:
        tile, part = whole + (item - whole) % split_k.tiles, (item - whole) // split_k.tiles
        depth, end = part_start(split_k, part, k, CONST.block_k), part_start(split_k, part + 1, k, CONST.block_k)
    row, column = _tile_coordinates(call, product, tile, CONST)
    accumulator = multiply_tile(call, product, row, column, depth, end, trace_events, slot, CONST)
    if lockstep & (item < whole):
        record_event(trace_events, slot + PER_TILE - 2, ALIGNING)
        wait_for_wave(call, 1, whole)
        record_event(trace_events, slot + PER_TILE - 1, COMPUTING)
    next_claim = begin_claim(call, NEXT_TILE)
    if item < whole:
        _store_tile(product, row, column, accumulator, CONST)
    else:
        store_part(split_k, tile - whole, part, accumulator)
        release_part(call, tile - whole)
    return finish_add(next_claim)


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
    inside = (rows < product.m) & (columns < product.n)
    if CONST.transposed_out:
        places = product.out + columns.to(tl.int64) * product.m + rows
    else:
        places = product.out + rows.to(tl.int64) * product.n + columns
    tl.store(places, narrow(accumulator, product.out.dtype.element_ty), inside)
