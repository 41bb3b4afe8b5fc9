"""The all-gather alone, on the fused kernel's copy code."""

import torch

from agg.kernels.fused import all_gather_kernel
from agg.kernels.launch import Launch, bind, copy_constants
from agg.ops.operands import check_shard, copy_arguments
from agg.ops.workspace import Workspace
from agg.plan.chunks import STEP_ROWS, cut_chunks


def prepare_all_gather(shard: torch.Tensor, workspace: Workspace, ctas: int, chunk_kib: int) -> Launch:
    """A launch that fills the workspace's gathered A with `ctas` CTAs. Collective."""
    check_shard(shard, workspace)
    row_bytes, chunk_bytes = shard[0].nbytes, chunk_kib * 1024
    rows = min(len(shard), max(1, chunk_bytes // row_bytes // STEP_ROWS) * STEP_ROWS)
    arguments = copy_arguments(shard, workspace, ctas, cut_chunks(rows, row_bytes, chunk_bytes), 1)
    return bind(all_gather_kernel, ctas, *arguments, *copy_constants(workspace.fabric.spec), num_warps=8)
