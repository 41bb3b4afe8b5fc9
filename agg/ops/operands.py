"""Checks of operands that the operators share."""

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from agg.errors import BadInput
from agg.ops.workspace import Workspace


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
    if weight.dim() == 2 and not weight.is_contiguous() and weight.T.is_contiguous() and weight.shape == shape:
        if workspace.is_fp8:
            raise BadInput(
                "weight is a transposed view, which FP8's tensor cores cannot read. Pass weight.contiguous()."
            )
        check_matrix("weight", weight.T, (shape[1], shape[0]), workspace)
    else:
        check_matrix("weight", weight, shape, workspace)


def weight_tiles(weight: torch.Tensor, block_n: int, block_k: int) -> TensorDescriptor:
    if weight.is_contiguous():
        return TensorDescriptor.from_tensor(weight, [block_n, block_k])
    return TensorDescriptor.from_tensor(weight.T, [block_k, block_n])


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
