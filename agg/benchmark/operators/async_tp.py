"""PyTorch's own overlap of matmul with all-gather or reduce-scatter, as a baseline."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from agg.comm.fabric import Fabric
from agg.comm.probe import fastest
from agg.comm.topology import has_peer_atomics
from agg.errors import Unavailable, first_line

# At every call PyTorch tests whether this is set, to any value, and may then take a single kernel for sm_90.
NATIVE_VARIABLE = "TORCH_SYMM_MEM_ENABLE_NATIVE_ASYNC_TP"
_NATIVE_ARCH = 90
_NATIVE_TILE_ROWS = 128

# Takes the group's name, and returns the product, which it allocates.
Setting = Callable[[str], torch.Tensor]


def prepare_async_tp(
    shard: torch.Tensor,
    weight: torch.Tensor,
    fabric: Fabric,
    scales: Sequence[torch.Tensor] | None = None,
    fast_accum: bool = False,
) -> Callable[[], torch.Tensor]:
    """The fastest of the settings that can run on these operands. Collective, and runs each."""

    def plain(group: str, return_a: bool = False, native: bool = False) -> torch.Tensor:
        if native:
            os.environ[NATIVE_VARIABLE] = "1"
        else:
            os.environ.pop(NATIVE_VARIABLE, None)
        return torch.ops.symm_mem.fused_all_gather_matmul(shard, [weight.T], 0, group, return_A=return_a)[1][0]

    def scaled(scales: Sequence[torch.Tensor], group: str) -> torch.Tensor:
        a_scale, weight_scale = scales
        return torch.ops.symm_mem.fused_all_gather_scaled_matmul(
            shard, [weight.T], a_scale, [weight_scale.T], 0, group, [None], [None], [torch.bfloat16], [fast_accum]
        )[1][0]

    if scales is not None:
        return prepare_fastest([partial(scaled, scales)], fabric)
    # Without A to return, PyTorch saves a copy, and gathers few rows by multicast. With it, it always pipelines.
    settings: list[Setting] = [plain, partial(plain, return_a=True)]
    if _native_can_run(shard, fabric):
        settings.append(partial(plain, native=True))
    return prepare_fastest(settings, fabric)


def prepare_async_tp_scatter(
    a: torch.Tensor,
    weight: torch.Tensor,
    fabric: Fabric,
    scales: Sequence[torch.Tensor] | None = None,
    fast_accum: bool = False,
) -> Callable[[], torch.Tensor]:
    """As `prepare_async_tp`, and returns this rank's rows of the sum."""

    def run(group: str) -> torch.Tensor:
        if scales is None:
            return torch.ops.symm_mem.fused_matmul_reduce_scatter(a, weight.T, "sum", 0, group)
        return torch.ops.symm_mem.fused_scaled_matmul_reduce_scatter(
            a, weight.T, scales[0], scales[1].T, "sum", 0, 0, group, [len(a), len(weight)],
            out_dtype=torch.bfloat16, use_fast_accum=fast_accum,
        )  # fmt: skip

    return prepare_fastest([run], fabric)


def _native_can_run(shard: torch.Tensor, fabric: Fabric) -> bool:
    """PyTorch checks none of this first. Its kernel holds every SM while it waits, so copies must need none."""
    return (
        fabric.spec.arch == _NATIVE_ARCH
        and not fabric.shares_device
        and shard.dtype == torch.bfloat16
        and len(shard) % _NATIVE_TILE_ROWS == 0
    )


def _check_placement(fabric: Fabric) -> None:
    if fabric.emulates_peers or fabric.device.type != "cuda":
        raise Unavailable("it needs real ranks on a GPU: the gpus or shared placement")
    if fabric.nodes > 1:
        raise Unavailable("it works within one node")
    if fabric.shares_device:
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        return
    own = fabric.device.index
    peers = [index for index in fabric.bootstrap.exchange(own, "name its GPU") if index != own]
    lacking = [(own, peer) for peer in peers if not has_peer_atomics(own, peer)]
    for pairs in fabric.bootstrap.exchange(lacking, "look for peer atomics"):
        if pairs:
            raise Unavailable(
                "its barrier needs native atomics between peers, and GPU {} has none to GPU {}".format(*pairs[0])
            )


def prepare_fastest(settings: Sequence[Setting], fabric: Fabric) -> Callable[[], torch.Tensor]:
    _check_placement(fabric)
    import torch.distributed._symmetric_memory  # noqa: F401  registers the operators

    calls = [partial(setting, dist.group.WORLD.group_name) for setting in settings]  # type: ignore[union-attr]
    refusals = [_refusal(call, fabric) for call in calls]
    if all(refusals):
        raise Unavailable(refusals[0])
    return fastest([call for call, refusal in zip(calls, refusals, strict=True) if not refusal], fabric)


def _refusal(call: Callable[[], torch.Tensor], fabric: Fabric) -> str | None:
    """The same on every rank."""
    own = None
    try:
        with fabric.blocking("setting up PyTorch's symmetric memory"):
            call()
    except (RuntimeError, AttributeError) as error:
        own = first_line(error)
    reasons = enumerate(fabric.bootstrap.exchange(own, "set up PyTorch's operator"))
    return next((f"PyTorch refused on rank {rank}: {reason}" for rank, reason in reasons if reason), None)
