"""PyTorch's own overlap of all-gather and matmul, as a baseline."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from agg.fabric.base import Fabric
from agg.ops.baselines import Unavailable


def prepare_async_tp(
    shard: torch.Tensor, weight: torch.Tensor, fabric: Fabric
) -> Callable[[], tuple[torch.Tensor, torch.Tensor]]:
    """A call that returns the gathered A and the product, which it allocates. Collective, and runs it once."""
    if fabric.plays_peers or fabric.device.type != "cuda":
        raise Unavailable("it needs real ranks on a GPU: the gpus or shared placement")
    if fabric.nodes > 1:
        raise Unavailable("it works within one node")
    if fabric.shares_device:
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    # Lets PyTorch choose its single-kernel path, at the sizes where it holds that one faster.
    os.environ.setdefault("TORCH_SYMM_MEM_ENABLE_NATIVE_ASYNC_TP", "1")
    import torch.distributed._symmetric_memory  # registers the operator

    group = dist.group.WORLD.group_name  # type: ignore[union-attr]

    def run() -> tuple[torch.Tensor, torch.Tensor]:
        gathered, [out] = torch.ops.symm_mem.fused_all_gather_matmul(shard, [weight.T], 0, group)
        return gathered, out

    refusal = None
    try:
        with fabric.blocking("setting up PyTorch's symmetric memory"):
            run()
    except (RuntimeError, AttributeError) as error:
        refusal = str(error).partition("\n")[0]
    for rank, reason in enumerate(fabric.control.exchange(refusal, "set up async-tp")):
        if reason:
            raise Unavailable(f"PyTorch refused on rank {rank}: {reason}")
    return run
