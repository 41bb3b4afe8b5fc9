"""What the operators' launches share on the Hopper back end."""

from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from agg.config.backends import SM90_CONSUMER_WARPS
from agg.config.options import LaunchOptions
from agg.kernels.launch import Unaligned, assembler
from agg.kernels.sm90.epilogue import TileScales
from agg.kernels.sm90.pipeline import BAND_ROWS, Tiling
from agg.kernels.sm90.tracing import Trace
from agg.kernels.sm90.vectors import MOST_SOURCES

_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.float8_e4m3fn: gl.float8e4nv}
# The error of the tensor cores' FP8 sums grows with the root of their length, and reaches 6e-3 at twice this.
_MOST_FAST_K = 16384


def tiles_of(matrix: torch.Tensor, *block: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout.get_default_for(list(block), _DTYPES[matrix.dtype])
    return TensorDescriptor.from_tensor(matrix, list(block), layout)


def tiles_and_bands(matrix: torch.Tensor, options: LaunchOptions) -> tuple[TensorDescriptor, TensorDescriptor]:
    return tiles_of(matrix, options.block_m, options.block_k), tiles_of(matrix, BAND_ROWS.value, options.block_k)


def weight_tiles(weight: torch.Tensor, options: LaunchOptions) -> TensorDescriptor:
    if weight.is_contiguous():
        return tiles_of(weight, options.block_n, options.block_k)
    return tiles_of(weight.T, options.block_k, options.block_n)


def tiling_for(weight: torch.Tensor, options: LaunchOptions, sources: int = 1) -> Tiling:
    """The consumers get the registers that their sums need, and the others hold loads in the rest."""
    promotes = weight.itemsize == 1 and (not options.fast_accum or weight.shape[1] > _MOST_FAST_K)
    crowded = promotes and options.block_n == 256
    vectors = 4 if crowded else 16
    return Tiling(
        *options.tile,
        stages=options.num_stages,
        transposed=not weight.is_contiguous(),
        promotes=promotes,
        whole_ctas=options.mechanism != "warps",
        consumer_registers=232 if crowded else 192,
        spare_registers=40 if crowded else 120,
        vectors=vectors,
        sources=min(max(2, 1 << (sources - 1).bit_length()), MOST_SOURCES.value, vectors),
    )


def as_constants(tiling: Tiling) -> Tiling:
    """Triton 3.6 would hand the kernel plain numbers, which a tuple there cannot hold."""
    return Tiling._make(map(gl.constexpr, tiling))


def scales_of(a: torch.Tensor, weight: torch.Tensor) -> TileScales:
    return TileScales(Unaligned(a), int(a.numel() > 1), Unaligned(weight), int(weight.numel() > 1))


def trace_into(events: torch.Tensor | None, ctas: int) -> Trace | None:
    return None if events is None else Trace(events, len(events) // ctas)


def settings(options: LaunchOptions) -> dict[str, Any]:
    """The first consumer's warps are those that Triton counts."""
    return {"num_warps": SM90_CONSUMER_WARPS // 2, **assembler(options.opt_level)}
