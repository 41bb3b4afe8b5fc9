"""Launching a kernel many times with the same arguments, at little cost to the host."""

from collections.abc import Callable
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from agg.kernels.instructions import INTERPRETED
from agg.plan.chunks import STEP_BYTES, STEP_ROWS
from agg.plan.device import DeviceSpec

# Triton 3.9 warns on every launch that leaves this to its default.
FP_FUSION = {"enable_fp_fusion": True}
_MOST_COPY_STAGES = 7

Launch = Callable[[], object]


def words(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int32)


def row_vectors(matrix: torch.Tensor) -> int:
    return matrix.shape[1] * matrix.element_size() // 16


def copy_constants(spec: DeviceSpec) -> tuple[bool, int]:
    """TMA and COPY_STAGES. The copy's buffers take over half an SM's shared memory, which keeps it to one CTA."""
    stages = min(_MOST_COPY_STAGES, spec.shared_bytes // (STEP_ROWS * STEP_BYTES) + 1)
    return spec.arch >= 90 and not INTERPRETED, stages


def bind(kernel: Any, ctas: int, *arguments: object, **settings: object) -> Launch:
    """Compile and load `kernel` now. On a GPU the launch keeps only addresses, so it holds no tensor alive."""
    if INTERPRETED:
        return lambda: kernel[(ctas,)](*arguments, **settings, **FP_FUSION)
    run = kernel.warmup(*arguments, grid=(ctas,), **settings, **FP_FUSION)[(ctas, 1, 1)]
    addresses = [_address(argument) for argument in arguments]
    return lambda: run(*addresses)


class _Base:
    """All that a descriptor needs of its tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype, self.data_ptr = tensor.dtype, tensor.data_ptr().__int__


def _address(argument: object) -> object:
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    if isinstance(argument, TensorDescriptor):
        return TensorDescriptor(_Base(argument.base), argument.shape, argument.strides, argument.block_shape)
    return argument
