"""FP8's float32 scales. Those of A travel with their rows, and lie after the rows in the gathered buffer."""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.protocol.call import Call
from agg.kernels.protocol.instructions import LANES, device_function, loop_bound


class Scales(NamedTuple):
    """A stride of 0 is a scale per tensor."""

    shard: tl.tensor
    shard_stride: tl.tensor
    weight: tl.tensor
    weight_stride: tl.tensor
    gathered: tl.tensor  # one per row of A
    offset_bytes: tl.tensor  # of those, in any rank's buffer


@device_function
def open_scales(
    call: Call, gathered: tl.tensor, row_vectors: tl.tensor,
    shard: tl.tensor, shard_stride: tl.tensor, weight: tl.tensor, weight_stride: tl.tensor,
) -> Scales:  # fmt: skip
    offset_bytes = (call.world * call.rows_per_rank).to(tl.int64) * row_vectors * 16
    return Scales(
        shard, shard_stride, weight, weight_stride, _floats(gathered.to(tl.int64) + offset_bytes), offset_bytes
    )


@device_function
def _floats(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.float32))


@device_function
def _copy(source: tl.tensor, stride: tl.tensor, target: tl.tensor, rows: tl.tensor) -> None:
    for first in range(0, loop_bound(rows), LANES):
        row = first + tl.arange(0, LANES)
        tl.store(target + row, tl.load(source + row * stride, mask=row < rows, cache_modifier=".cg"), row < rows)


@device_function
def stage_scales(call: Call, scales: Scales, row: tl.tensor, rows: tl.tensor) -> None:
    """Before the rows themselves, whose release then covers them."""
    target = scales.gathered + call.rank * call.rows_per_rank + row
    _copy(scales.shard + row * scales.shard_stride, scales.shard_stride, target, rows)


@device_function
def pull_scales(scales: Scales, source: tl.tensor, first_row: tl.tensor, rows: tl.tensor) -> None:
    """With the rows' first segment, which every tile acquires before any other."""
    _copy(_floats(source + scales.offset_bytes) + first_row, 1, scales.gathered + first_row, rows)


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
