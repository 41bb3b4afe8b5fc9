"""A fabric over a process group that is the user's own."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from agg.comm.bootstrap import Bootstrap, RefusedTogether, machine_name
from agg.comm.driver import describe_current_gpu
from agg.comm.fabric import Fabric
from agg.comm.host_memory import InterpretingFabric
from agg.comm.nvshmem import NvshmemFabric
from agg.comm.torch_symmetric import TorchSymmetricFabric, serves_any_group
from agg.config.links import Link
from agg.errors import BadInput


@dataclass
class _Nvshmem:
    """The process's one. Even once finalised, it keeps the ranks that it first started on."""

    started_on: tuple[list[int], torch.device] | None = None
    fabric: Fabric | None = None
    workspaces: int = 0


_NVSHMEM = _Nvshmem()
# By their ranks' processes, whose link is then measured only once.
_IN_NODE: dict[tuple[str, ...], Fabric] = {}


def meet_group(group: dist.ProcessGroup, timeout_s: float) -> Bootstrap:
    """The ranks' attempts at a workspace pair up by number, so one that will be refused must come here too."""
    store, rank = dist.distributed_c10d._get_process_group_store(group), dist.get_rank(group)
    prefix = f"agg/workspace/{store.add(f'agg/workspaces/{rank}', 1)}"
    return Bootstrap(rank, dist.get_world_size(group), timeout_s, dist.PrefixStore(prefix, store))


def join_group(
    group: dist.ProcessGroup, bootstrap: Bootstrap, device: torch.device, sizes: dict[str, Any]
) -> Fabric:
    """Collective. The ranks must agree in `sizes`."""
    bootstrap.require_same(sizes | {"device": device.type}, "workspaces")
    if device.type == "cpu":
        return InterpretingFabric(bootstrap, Link("none"))
    if not (bootstrap.on_one_machine and all(bootstrap.exchange(serves_any_group(device), "name its allocator"))):
        return _join_nvshmem(group, bootstrap, device)
    processes = tuple(bootstrap.exchange(f"{os.getpid()} {device}", "name its process"))
    if processes not in _IN_NODE:
        _IN_NODE[processes] = _on_gpus(TorchSymmetricFabric, bootstrap, device)
    return _IN_NODE[processes].with_bootstrap(bootstrap)


def _join_nvshmem(group: dist.ProcessGroup, bootstrap: Bootstrap, device: torch.device) -> Fabric:
    place = dist.get_process_group_ranks(group), device
    with bootstrap.together("join the group"):
        if (first := _NVSHMEM.started_on or place) != place:
            raise BadInput(
                f"NVSHMEM serves one group in a process, and was started for ranks {first[0]} on {first[1]}. "
                "Use those for every workspace that spans machines."
            )
    if not _NVSHMEM.fabric:
        _NVSHMEM.fabric, _NVSHMEM.started_on = _on_gpus(NvshmemFabric, bootstrap, device), place
    _NVSHMEM.workspaces += 1
    return _NVSHMEM.fabric.with_bootstrap(bootstrap)


def leave_group(fabric: Fabric) -> None:
    """Collective."""
    if isinstance(fabric, NvshmemFabric):
        _NVSHMEM.workspaces -= 1
        # NVSHMEM 3.4.5 crashes at exit if it was restarted and left open; with a network, if left open at all.
        if _NVSHMEM.workspaces or fabric.bootstrap.on_one_machine:
            return
        _NVSHMEM.fabric = None
    fabric.close()


def count_nodes(machines: list[Any]) -> int:
    """From each rank's machine."""
    size = machines.count(machines[0])
    if any(machines.count(one) != size or one != machines[rank - rank % size] for rank, one in enumerate(machines)):
        raise RefusedTogether("The group's ranks must come node by node, with as many on each. Use another group.")
    return len(machines) // size


def _on_gpus(
    kind: type[NvshmemFabric | TorchSymmetricFabric], bootstrap: Bootstrap, device: torch.device
) -> Fabric:
    with bootstrap.together("describe its GPU"):
        spec = describe_current_gpu(device)
    bootstrap.require_same_device(spec)
    own = machine_name(), str(torch.cuda.get_device_properties(device).uuid)
    machines, uuids = zip(*bootstrap.exchange(own, "name its GPU"), strict=True)
    shared = len(set(uuids)) < len(uuids)
    link = Link("none" if shared else "p2p", nodes=count_nodes(list(machines)))
    return kind(bootstrap, "shared" if shared else "gpus", link, device, spec)
