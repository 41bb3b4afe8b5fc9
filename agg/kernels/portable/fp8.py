"""FP8: its scales, and a tile's steps along K, which Hopper's tensor cores sum in about 14 bits.

Both ways here move those sums on into wider ones, with a tile whose fp32 sums already fill half of the registers.
"""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.portable.tile_steps import joined, subtiles
from agg.kernels.protocol.call import Call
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
    start: tl.tensor, stop: tl.tensor, accumulator: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Promotes each subtile's sum after two steps. `weight` loads one subtile.

    A step begins with the subtile that the last one ended with, so the tensor cores work on from one into the next.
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


class Scales(NamedTuple):
    """In float32. A stride of 0 is a scale per tensor."""

    shard: tl.tensor
    shard_stride: tl.tensor
    weight: tl.tensor
    weight_stride: tl.tensor
    gathered: tl.tensor  # one per row of A: they travel with their rows, and lie after them in the buffer


@device_function
def _copy_scales(source: tl.tensor, stride: tl.tensor, target: tl.tensor, rows: tl.tensor) -> None:
    for first in range(0, loop_bound(rows), LANES):
        row = first + tl.arange(0, LANES)
        tl.store(target + row, tl.load(source + row * stride, mask=row < rows, cache_modifier=".cg"), row < rows)


@device_function
def stage_scales(call: Call, scales: Scales, row: tl.tensor, rows: tl.tensor) -> None:
    """Before the rows themselves, whose release then covers them."""
    target = scales.gathered + call.rank * call.rows_per_rank + row
    _copy_scales(scales.shard + row * scales.shard_stride, scales.shard_stride, target, rows)


@device_function
def pull_scales(scales: Scales, to_peer_bytes: tl.tensor, first_row: tl.tensor, rows: tl.tensor) -> None:
    """With the rows' first segment, which every tile acquires before any other."""
    source = (scales.gathered.to(tl.int64) + to_peer_bytes).to(tl.pointer_type(tl.float32))
    _copy_scales(source + first_row, 1, scales.gathered + first_row, rows)


@device_function
def row_scales(call: Call, scales: Scales, row: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Of a tile that has acquired its rows' first segment."""
    rows = row + tl.arange(0, BLOCK_M)
    own_rows = rows - call.rank * call.rows_per_rank
    own = (own_rows >= 0) & (own_rows < call.rows_per_rank)
    places = tl.where(own, scales.shard + own_rows * scales.shard_stride, scales.gathered + rows)
    return tl.load(places, mask=rows < call.world * call.rows_per_rank, other=0, cache_modifier=".cg")


@device_function
def column_scales(scales: Scales, column: tl.tensor, n: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    columns = column + tl.arange(0, BLOCK_N)
    return tl.load(scales.weight + columns * scales.weight_stride, mask=columns < n, other=0)
