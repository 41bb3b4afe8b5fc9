"""The torch.distributed process group behind a library's all-gather."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from agg.errors import PeerTimeout
from agg.fabric.control import START_GRACE_S, Control


def start_group(control: Control, device: torch.device) -> None:
    """NCCL for a GPU and gloo for a CPU. All ranks are on this node, so both stay on loopback."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    on_gpu = device.type == "cuda"
    # On a GPU the fabric's own deadline comes first: NCCL's ends the process with a stack dump.
    timeout_s = control.timeout_s + (3 if on_gpu else 1) * START_GRACE_S
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=control.store or dist.HashStore(),
        rank=control.rank,
        world_size=control.size,
        timeout=timedelta(seconds=timeout_s),
        device_id=device if on_gpu else None,
    )


def group_gather(shard: torch.Tensor, gathered: torch.Tensor) -> None:
    # PyTorch 2.13 renamed the call and warns about the old name.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    try:
        gather(gathered.view(torch.uint8), shard.view(torch.uint8))
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise PeerTimeout(
            f"The {dist.get_backend()} all-gather failed on rank {dist.get_rank()}: {reason}"
        ) from None
