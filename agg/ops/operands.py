"""Checks of operands that the operators share."""

from typing import NamedTuple

import torch

from agg.config.problem import Problem
from agg.errors import BadInput
from agg.ops.workspace import Workspace


class Scales(NamedTuple):
    """For FP8: float32, and each either one number or one per row."""

    a: torch.Tensor
    weight: torch.Tensor


def check_scales(scales: Scales | None, a: torch.Tensor, weight: torch.Tensor, workspace: Workspace) -> None:
    if (scales is not None) != workspace.is_fp8:
        need = "need scale_a and scale_weight" if workspace.is_fp8 else "take no scales"
        raise BadInput(f"Operands in {workspace.dtype} {need}.")
    for name, scale, rows in zip(("scale_a", "scale_weight"), scales or (), (len(a), len(weight)), strict=False):
        if (scale.dtype, scale.device) != (torch.float32, workspace.fabric.device) or not scale.is_contiguous():
            raise BadInput(f"{name} is {scale.dtype} on {scale.device}. Use contiguous float32 on {a.device}.")
        if scale.numel() not in (1, rows):
            raise BadInput(f"{name} has {scale.numel()} values. Give one, or one for each of the {rows} rows.")


def as_scaled(problem: Problem, scales: Scales | None) -> Problem:
    return problem._replace(dtype="fp8-tensor") if scales and scales.a.numel() == 1 else problem


def check_shard(shard: torch.Tensor, workspace: Workspace) -> int:
    """Returns M."""
    workspace.check()
    check_width(f"a_shard has {shard.shape[-1]} columns", shard.shape[-1], workspace)
    check_matrix("a_shard", shard, (len(shard), shard.shape[-1]), workspace)
    most = workspace.max_rows // workspace.fabric.world
    if len(shard) > most:
        raise BadInput(f"a_shard has {len(shard)} rows, and the workspace holds {most} per rank. Raise max_rows.")
    return len(shard) * workspace.fabric.world


def check_width(what: str, width: int, workspace: Workspace) -> None:
    if width not in workspace.widths:
        raise BadInput(
            f"{what}, and the workspace is for {' or '.join(map(str, workspace.widths))}. Make one for {width}."
        )


def check_weight(weight: torch.Tensor, shape: tuple[int, int], workspace: Workspace) -> None:
    """N rows of K, or the transpose of K rows of N."""
    if _is_transpose(weight, shape):
        if workspace.is_fp8:
            raise BadInput(
                "weight is a transposed view, which FP8's tensor cores cannot read. Pass weight.contiguous()."
            )
        check_matrix("weight", weight.T, (shape[1], shape[0]), workspace)
    else:
        check_matrix("weight", weight, shape, workspace)


def check_product(out: torch.Tensor, shape: tuple[int, int], workspace: Workspace) -> None:
    """M rows of N, or the transpose of N rows of M."""
    if _is_transpose(out, shape) and not shape[1] % 8:
        out, shape = out.T, (shape[1], shape[0])
    check_matrix("out", out, shape, workspace, workspace.out_dtype)


def _is_transpose(matrix: torch.Tensor, shape: tuple[int, int]) -> bool:
    return matrix.shape == shape and not matrix.is_contiguous() and matrix.T.is_contiguous()


def check_matrix(
    name: str, matrix: torch.Tensor, shape: tuple[int, int], workspace: Workspace, dtype: torch.dtype | None = None
) -> None:
    dtype = dtype or workspace.dtype
    if matrix.shape != shape or 0 in shape:
        raise BadInput(f"{name} has shape {tuple(matrix.shape)}. It must be {shape}, and not empty.")
    if (matrix.dtype, matrix.device) != (dtype, workspace.fabric.device):
        raise BadInput(
            f"{name} is {matrix.dtype} on {matrix.device}. "
            f"It must be {dtype} on {workspace.fabric.device}, as the workspace is."
        )
    if shape[1] * matrix.element_size() % 16:
        raise BadInput(f"{name} has {shape[1]} columns, which do not make 16-byte rows. Pad it.")
    if matrix.stride() != (shape[1], 1) or matrix.data_ptr() % 16:
        raise BadInput(
            f"{name} is a transposed, sliced or unaligned view (strides {matrix.stride()}). "
            f"Pass {name}.clone(memory_format=torch.contiguous_format)."
        )
