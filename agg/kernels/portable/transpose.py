"""A transposing copy at the memory's speed, of which PyTorch's reaches a fifth."""

import torch
import triton
import triton.language as tl

from agg.config.chunks import ceil_div
from agg.kernels.triton_differences import FP_FUSION

_EDGE = tl.constexpr(64)


@triton.jit
def transpose_kernel(
    source: tl.tensor, out: tl.tensor, rows: tl.tensor, columns: tl.tensor, pitch: tl.tensor
) -> None:
    across = (columns + _EDGE - 1) // _EDGE
    row = (tl.program_id(0) // across * _EDGE + tl.arange(0, _EDGE)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % across * _EDGE + tl.arange(0, _EDGE)).to(tl.int64)[None, :]
    inside = (row < rows) & (column < columns)
    tl.store(out + column * rows + row, tl.load(source + row * pitch + column, mask=inside), mask=inside)


def transpose_into(source: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Of 16-bit values. `source` may be some columns of a matrix."""
    rows, columns = source.shape
    grid = (ceil_div(rows, _EDGE.value) * ceil_div(columns, _EDGE.value),)
    transpose_kernel[grid](
        source.view(torch.int16), out.view(torch.int16), rows, columns, source.stride(0), **FP_FUSION
    )
    return out
