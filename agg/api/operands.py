"""From the tensors that a model has to those that the kernels read."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from agg.errors import BadInput
from agg.ops.operands import Scales


def fresh(size: tuple[int, ...], dtype: torch.dtype, on_gpu: bool) -> Tensor:
    """As Inductor allocates, past the dispatcher, which would be a tenth of a call's cost to the host."""
    guards: Any = torch._C._dynamo.guards
    return (guards._empty_strided_cuda if on_gpu else guards._empty_strided_cpu)(size, _strides(size), dtype)


@functools.lru_cache(maxsize=1024)
def _strides(size: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(size[after:]) for after in range(1, len(size) + 1))


def flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.flatten(0, -2)


def as_rows(name: str, tensor: Tensor) -> Tensor:
    """A matrix with contiguous, aligned rows; a copy if need be."""
    if tensor.dim() < 2 or not tensor.numel():
        raise BadInput(
            f"{name} has shape {tuple(tensor.shape)}. It needs two or more dimensions, none of them empty."
        )
    rows = flat(tensor)
    if rows.stride() != (rows.shape[1], 1) or rows.data_ptr() % 16:
        return rows.clone(memory_format=torch.contiguous_format)
    return rows


def output_width(weight: Tensor, k: int) -> int:
    shape = weight.shape
    if len(shape) != 2 or shape[1] != k:
        remedy = "Pass weight.T" if len(shape) == 2 and shape[0] == k else f"It must be N rows of {k}"
        raise BadInput(f"weight has shape {tuple(shape)}. {remedy}, as torch.nn.Linear stores it.")
    if shape[0] % 8:
        raise BadInput(f"weight has {shape[0]} rows. Use a multiple of 8, for 16-byte rows of output.")
    return shape[0]


def as_scales(
    a_shard: Tensor, weight: Tensor, scale_a: Tensor | None, scale_weight: Tensor | None
) -> Scales | None:
    if scale_a is None and scale_weight is None:
        return None
    if scale_a is None or scale_weight is None:
        raise BadInput("scale_a and scale_weight go together. Give both for FP8, and otherwise neither.")
    leading, n = tuple(a_shard.shape[:-1]), weight.shape[0]
    rows = a_shard.shape[:-1].numel()
    for name, scale, shapes in (
        ("scale_a", scale_a, [(*leading, 1), leading, (rows, 1), (rows,)]),
        ("scale_weight", scale_weight, [(n,), (n, 1), (1, n)]),
    ):
        if scale.numel() != 1 and scale.shape not in shapes:
            raise BadInput(f"{name} has shape {tuple(scale.shape)}. Give one value, or one per row: {shapes[0]}.")
    return Scales(scale_a.contiguous(), scale_weight.contiguous())
