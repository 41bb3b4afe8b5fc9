"""The plain ways to gather and to multiply."""

from collections.abc import Callable

import torch

from agg.comm.probe import fastest
from agg.config.exchange_layout import BUFFERS
from agg.errors import Unavailable
from agg.ops.gather.launch import prepare_copy
from agg.ops.workspace import Workspace

# Returns the gathered A, in whichever of the workspace's buffers it is.
Gathering = Callable[[], torch.Tensor]


def multiply(a: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    """cuBLAS on a GPU, with torch's defaults."""
    torch.mm(a, weight.T, out=out)


def multiply_scaled(
    a: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    a_scale: torch.Tensor,
    weight_scale: torch.Tensor,
    fast_accum: bool,
) -> None:
    """FP8, with each scale a column. On a CPU torch has no such product by rows."""
    if a.is_cuda:
        torch._scaled_mm(
            a, weight.T, a_scale, weight_scale.T, out_dtype=out.dtype, use_fast_accum=fast_accum, out=out
        )
    else:
        out.copy_(a.float() @ weight.float().T * a_scale * weight_scale.T)


def check_shards_scales(per_row: bool, rows_per_rank: int, world: int) -> None:
    """For a baseline that multiplies shard by shard."""
    if per_row and rows_per_rank % 4 and world > 1:
        raise Unavailable(
            "cuBLAS needs each shard's scales 16-byte aligned, which takes a multiple of 4 rows per rank"
        )


def prepare_own_gather(shard: torch.Tensor, workspace: Workspace) -> Gathering:
    """agg's, on every SM."""
    copy, turn = prepare_copy(shard, workspace), workspace.turn
    rows = [workspace.gathered(workspace.fabric.world * len(shard), buffer=buffer) for buffer in range(BUFFERS)]
    return lambda: (copy(), rows[turn.buffer])[1]


def prepare_library_gather(shard: torch.Tensor, workspace: Workspace) -> Gathering:
    """The placement's own all-gather into the workspace's first buffer, or agg's where it has none."""
    gather = workspace.fabric.own_gather(workspace.buffer)
    if gather is None:
        return prepare_own_gather(shard, workspace)
    gathered = workspace.gathered(workspace.fabric.world * len(shard), buffer=0)

    def run() -> torch.Tensor:
        gather(shard, gathered)
        return gathered

    return run


def prepare_fastest_gather(shard: torch.Tensor, workspace: Workspace) -> Gathering:
    """As `prepare_library_gather`; but on solo's real links, agg's copy where that beats the driver's."""
    fabric = workspace.fabric
    library = prepare_library_gather(shard, workspace)
    if not fabric.emulates_peers or fabric.link.is_rate_limited or fabric.device.type != "cuda":
        return library
    return fastest([library, prepare_own_gather(shard, workspace)], fabric)
