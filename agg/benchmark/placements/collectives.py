"""The torch.distributed process group behind a library's all-gather."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from agg.comm.bootstrap import START_GRACE_S, Bootstrap
from agg.errors import PeerTimeout, first_line


def start_group(bootstrap: Bootstrap, device: torch.device) -> None:
    """NCCL for a GPU and gloo for a CPU. On one machine both stay on loopback."""
    if bootstrap.on_one_machine:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    on_gpu = device.type == "cuda"
    # On a GPU the fabric's own deadline comes first: NCCL's ends the process with a stack dump.
    timeout_s = bootstrap.timeout_s + (3 if on_gpu else 0.5) * START_GRACE_S
    backend = "nccl" if on_gpu else "gloo"
    with _in_plain_words(f"Starting {backend}", bootstrap.rank):
        dist.init_process_group(
            backend,
            store=bootstrap.store or dist.HashStore(),
            rank=bootstrap.rank,
            world_size=bootstrap.size,
            timeout=timedelta(seconds=timeout_s),
            device_id=device if on_gpu else None,
        )


def group_gather(shard: torch.Tensor, gathered: torch.Tensor) -> None:
    # PyTorch 2.13 renamed the call and warns about the old name.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    with _in_plain_words(f"The {dist.get_backend()} all-gather", dist.get_rank()):
        gather(gathered.view(torch.uint8), shard.view(torch.uint8))


def group_reduce_scatter(partial: torch.Tensor, out: torch.Tensor) -> None:
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    with _in_plain_words(f"The {dist.get_backend()} reduce-scatter", dist.get_rank()):
        scatter(out, partial)


def group_all_reduce(partial: torch.Tensor) -> torch.Tensor:
    """In place."""
    with _in_plain_words(f"The {dist.get_backend()} all-reduce", dist.get_rank()):
        dist.all_reduce(partial)
    return partial


def group_all_to_all(sent: torch.Tensor, received: torch.Tensor, sends: list[int], receives: list[int]) -> None:
    """The counts are of rows, for each rank."""
    with _in_plain_words(f"The {dist.get_backend()} all-to-all", dist.get_rank()):
        dist.all_to_all_single(received.view(torch.uint8), sent.view(torch.uint8), receives, sends)


@contextmanager
def _in_plain_words(what: str, rank: int) -> Iterator[None]:
    """The libraries report a lost peer with a page of C++ frames."""
    try:
        yield
    except RuntimeError as error:
        reason = first_line(error)
        raise PeerTimeout(f"{what} failed on rank {rank}: {reason}") from None
