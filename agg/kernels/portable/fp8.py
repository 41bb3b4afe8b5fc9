"""A tile's steps along K in FP8, which Hopper's tensor cores sum in about 14 bits.

Both ways here move those sums on into wider ones, with a tile whose fp32 sums already fill half of the registers.
"""

import triton.language as tl

from agg.kernels.portable.tile_steps import joined, subtiles
from agg.kernels.protocol.instructions import accumulate, add_to_either, device_function, loop_bound

# How a tile is summed.
PLAIN = tl.constexpr(0)
PROMOTED = tl.constexpr(1)  # by Triton, after each step
BY_SUBTILES = tl.constexpr(2)
BANKED = tl.constexpr(3)

# The error of the tensor cores' sums grows with the root of their length, and reaches 6e-3 at twice this.
BANK_DEPTH = tl.constexpr(16384)


@device_function
def steps_by_subtiles(
    a: tl.tensor_descriptor, row: tl.tensor, weight: tl.tensor_descriptor, column: tl.tensor,
    start: tl.tensor, stop: tl.tensor, accumulator: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Promotes each half's sum after two steps. `weight` loads half a tile.

    A step begins with the half that the last one ended with, so the tensor cores work on from one into the next.
    """
    WIDTH: tl.constexpr = weight.block_shape[0]
    STEP: tl.constexpr = weight.block_shape[1]
    left, right = subtiles(accumulator)
    begun = tl.full(left.shape, 0, tl.float32)
    for step in range(loop_bound(start), loop_bound(stop), STEP):
        rows, odd = a.load([row, step]), (step & STEP) != 0
        first = weight.load([column + tl.where(odd, WIDTH, 0), step])
        second = weight.load([column + tl.where(odd, 0, WIDTH), step])
        left, right = add_to_either(left, right, accumulate(rows, tl.trans(first), begun, False), odd)
        begun = accumulate(rows, tl.trans(second), tl.full(left.shape, 0, tl.float32), False)
    left, right = add_to_either(left, right, begun, ((stop - 1) & STEP) == 0)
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
