"""Checks and kernel arguments that the operators share."""

import torch

from agg.errors import BadInput
from agg.kernels.launch import row_vectors, words
from agg.ops.workspace import Workspace
from agg.plan.chunks import Chunks, ceil_div
from agg.plan.roles import Roles


def copy_arguments(
    shard: torch.Tensor, workspace: Workspace, roles: Roles, pieces: int, chunks: Chunks, group_chunks: int
) -> list[object]:
    """The first arguments of every kernel that follows the protocol."""
    fabric = workspace.fabric
    return [
        workspace.state, words(workspace.mailbox.local), workspace.mailbox.addresses,
        *fabric.alarm.kernel_arguments, *fabric.pace_arguments,
        fabric.rank, fabric.world, len(shard),
        *((workspace.network.table, roles.inter_ctas) if workspace.network else (None, None)),
        words(shard), words(workspace.buffer.local), workspace.buffer.addresses, row_vectors(shard),
        ceil_div(len(shard), pieces), chunks.segment_bytes // 16, chunks.segments, chunks.rows, group_chunks,
    ]  # fmt: skip


def check_shard(shard: torch.Tensor, workspace: Workspace) -> int:
    """Returns M."""
    workspace.check()
    check_matrix("shard", shard, (len(shard), workspace.k), workspace)
    most = workspace.max_rows // workspace.fabric.world
    if len(shard) > most:
        raise BadInput(f"shard has {len(shard)} rows, and the workspace holds {most} per rank. Make a larger one.")
    return len(shard) * workspace.fabric.world


def check_matrix(name: str, matrix: torch.Tensor, shape: tuple[int, int], workspace: Workspace) -> None:
    if matrix.shape != shape or 0 in shape:
        raise BadInput(f"{name} has shape {tuple(matrix.shape)}. It must be {shape}, and not empty.")
    if (matrix.dtype, matrix.device) != (workspace.dtype, workspace.fabric.device):
        raise BadInput(
            f"{name} is {matrix.dtype} on {matrix.device}. "
            f"It must be {workspace.dtype} on {workspace.fabric.device}, as the workspace is."
        )
    if shape[1] * matrix.element_size() % 16:
        raise BadInput(f"{name} has {shape[1]} columns, which do not make 16-byte rows. Pad it.")
    if matrix.stride() != (shape[1], 1) or matrix.data_ptr() % 16:
        raise BadInput(
            f"{name} is a transposed, sliced or unaligned view (strides {matrix.stride()}). "
            f"Pass {name}.clone(memory_format=torch.contiguous_format)."
        )
