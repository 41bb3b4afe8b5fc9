"""agg's gather and then cuBLAS, for the shapes at which a search has found that faster than the fused kernel."""

import torch

from agg.kernels.launch import Launch
from agg.ops.gather.launch import prepare_gather
from agg.ops.workspace import Workspace


def prepare_gather_then_multiply(
    shard: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, workspace: Workspace
) -> Launch:
    """Of 16-bit operands. It holds them. After an expired wait a column of A is NaN, and so all of `out`."""
    gather = prepare_gather(shard, workspace)

    def launch() -> None:
        gather()
        a = workspace.gathered(len(out), shard.shape[1])
        a[:, 0].masked_fill_(workspace.fabric.abort_flag.is_raised(), torch.nan)
        torch.mm(a, weight.T, out=out)

    return launch
