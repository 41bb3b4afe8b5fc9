"""FP8: its scales, and a tile's steps along K, which Hopper's tensor cores sum in about 14 bits.

Both ways here move those sums on into wider ones, with a tile whose fp32 sums already fill half of the registers.
"""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.portable.tile_steps import joined, multiply_step, subtiles
from agg.kernels.protocol.exchange import Exchange
from agg.kernels.protocol.instructions import LANES, accumulate, add_to_either, device_function, loop_bound

# How a tile is accumulated.
PLAIN = tl.constexpr(0)
PROMOTED = tl.constexpr(1)  # by Triton, after each step
PROMOTED_SUBTILES = tl.constexpr(2)  # one subtile in each step
BANKED = tl.constexpr(3)

# The error of the tensor cores' sums grows with the root of their length, and reaches 6e-3 at twice this.
BANK_DEPTH = tl.constexpr(16384)


@device_function
def promoted_subtile_steps(
    a: tl.tensor_descriptor, row: tl.tensor, weight: tl.tensor_descriptor, column: tl.tensor,
    start: tl.tensor, stop: tl.tensor, accumulator: tl.tensor, begun: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Promotes each subtile's sum after two steps. `weight` loads one subtile.

    A step begins with the subtile that the last one ended with, so the tensor cores work on from one into the next.
    That subtile's sum is `begun`. It lasts over a wait for rows, or the result's bits would depend on their timing.
    """
    WIDTH: tl.constexpr = weight.block_shape[0]
    STEP: tl.constexpr = weight.block_shape[1]
    left, right = subtiles(accumulator)
    for step in range(loop_bound(start), loop_bound(stop), STEP):
        rows, odd = a.load([row, step]), (step & STEP) != 0
        first = weight.load([column + tl.where(odd, WIDTH, 0), step])
        second = weight.load([column + tl.where(odd, 0, WIDTH), step])
        left, right = add_to_either(left, right, accumulate(rows, tl.trans(first), begun, False), odd)
        begun = accumulate(rows, tl.trans(second), tl.full(left.shape, 0, tl.float32), False)
    return joined(left, right), begun


@device_function
def promote_last(accumulator: tl.tensor, begun: tl.tensor, end: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    left, right = subtiles(accumulator)
    left, right = add_to_either(left, right, begun, ((end - 1) & STEP) == 0)
    return joined(left, right)


@device_function
def withdraw(accumulator: tl.tensor, bank: tl.tensor) -> tl.tensor:
    left, right = (bank << 16).to(tl.float32, bitcast=True), (bank >> 16 << 16).to(tl.float32, bitcast=True)
    return accumulator + joined(left, right)


@device_function
def _deposit(accumulator: tl.tensor) -> tl.tuple:
    """Two sums' upper 16 bits share a register of the bank. The rest of each stays, so nothing is rounded."""
    upper = accumulator.to(tl.uint32, bitcast=True) >> 16 << 16
    left, right = subtiles(upper)
    return accumulator - upper.to(tl.float32, bitcast=True), left >> 16 | right


@device_function
def banked_steps(
    a: tl.tensor_descriptor, row: tl.tensor, weight: tl.tensor_descriptor, column: tl.tensor,
    start: tl.tensor, stop: tl.tensor, accumulator: tl.tensor, bank: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """For fast_accum. Every BANK_DEPTH the sums move into `bank`, so the error does not grow with K."""
    for step in range(loop_bound(start), loop_bound(stop), weight.block_shape[1]):
        accumulator = accumulate(a.load([row, step]), tl.trans(weight.load([column, step])), accumulator, False)
        if (((BANK_DEPTH - 1) & step) == 0) & (step > 0):
            accumulator, bank = _deposit(withdraw(accumulator, bank))
    return accumulator, bank


@device_function
def multiply_whole_k(
    a: tl.tensor_descriptor, row: tl.tensor, weight: tl.tensor_descriptor, column: tl.tensor, k: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile whose operands are all there, summed in any of the ways."""
    accumulator = tl.full((CONST.block_m, CONST.block_n), 0, tl.float32)
    if CONST.accumulation == PROMOTED_SUBTILES:
        begun = tl.full((CONST.block_m, CONST.block_n // 2), 0, tl.float32)
        accumulator, begun = promoted_subtile_steps(a, row, weight, column, k * 0, k, accumulator, begun)
        accumulator = promote_last(accumulator, begun, k, CONST.block_k)
    elif CONST.accumulation == BANKED:
        bank = tl.full((CONST.block_m, CONST.block_n // 2), 0, tl.uint32)
        accumulator, bank = banked_steps(a, row, weight, column, k * 0, k, accumulator, bank)
        if k > BANK_DEPTH:
            accumulator = withdraw(accumulator, bank)
    else:
        for step in range(0, loop_bound(k), CONST.block_k):
            accumulator = multiply_step(
                a.load([row, step]), weight, column, step, accumulator, CONST.transposed,
                CONST.accumulation == PROMOTED,
            )  # fmt: skip
    return accumulator


class Scales(NamedTuple):
    """In float32. A stride of 0 is a scale per tensor. In a gather, one per row of A lands after the rows."""

    a: tl.tensor
    a_stride: tl.tensor
    weight: tl.tensor
    weight_stride: tl.tensor


@device_function
def push_scales(
    scales: Scales, is_own: tl.tensor, own_row: tl.tensor, theirs: tl.tensor, target: tl.tensor, rows: tl.tensor
) -> None:
    """With the rows' first segment, which every tile acquires before any other. `theirs` is an emulated peer's."""
    source = tl.where(is_own, (scales.a + own_row * scales.a_stride).to(tl.int64), theirs).to(scales.a.dtype)
    stride = tl.where(is_own, scales.a_stride, 1)
    for first in range(0, loop_bound(rows), LANES):
        row = first + tl.arange(0, LANES)
        tl.store(target.to(scales.a.dtype) + row, tl.load(source + row * stride, mask=row < rows), row < rows)


@device_function
def row_scales(
    exchange: Exchange, scales: Scales, row_vectors: tl.tensor, row: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Of a tile that has acquired its rows' first segment."""
    rows, m = row + tl.arange(0, BLOCK_M), exchange.world * exchange.rows_per_rank
    own_rows = rows - exchange.rank * exchange.rows_per_rank
    own = (own_rows >= 0) & (own_rows < exchange.rows_per_rank)
    landed = (exchange.data + m.to(tl.int64) * row_vectors * 4).to(scales.a.dtype)
    places = tl.where(own, scales.a + own_rows * scales.a_stride, landed + rows)
    return tl.load(places, mask=rows < m, other=0, cache_modifier=".cg")


@device_function
def column_scales(scales: Scales, column: tl.tensor, n: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    columns = column + tl.arange(0, BLOCK_N)
    return tl.load(scales.weight + columns * scales.weight_stride, mask=columns < n, other=0)
