"""A fabric over a process group that is the user's own."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from agg.errors import BadInput
from agg.fabric.base import Fabric
from agg.fabric.control import Control, RefusedTogether, machine_name
from agg.fabric.cpu import InterpretingFabric
from agg.fabric.cuda import describe_current_gpu
from agg.fabric.nvshmem import NvshmemFabric
from agg.plan.links import Link


@dataclass
class _Nvshmem:
    """The process's one. Even once finalised, it keeps the ranks that it first started on."""

    started_on: tuple[list[int], torch.device] | None = None
    fabric: Fabric | None = None
    workspaces: int = 0


_NVSHMEM = _Nvshmem()


def join_group(group: dist.ProcessGroup, device: torch.device, timeout_s: float, sizes: dict[str, Any]) -> Fabric:
    """Collective. The ranks must agree in `sizes`."""
    store, rank = dist.distributed_c10d._get_process_group_store(group), dist.get_rank(group)
    prefix = f"agg/workspace/{store.add(f'agg/workspaces/{rank}', 1)}"
    control = Control(rank, dist.get_world_size(group), timeout_s, dist.PrefixStore(prefix, store))
    control.require_same(sizes | {"device": device.type}, "workspaces")
    if device.type == "cpu":
        return InterpretingFabric(control, Link("none"))
    place = dist.get_process_group_ranks(group), device
    with control.together("join the group"):
        if (first := _NVSHMEM.started_on or place) != place:
            raise BadInput(
                f"NVSHMEM serves one group in a process, and was started for ranks {first[0]} on {first[1]}. "
                "Use those for every workspace."
            )
    if not _NVSHMEM.fabric:
        _NVSHMEM.fabric, _NVSHMEM.started_on = _on_gpus(control, device), place
    _NVSHMEM.workspaces += 1
    return _NVSHMEM.fabric.with_control(control)


def leave_group(fabric: Fabric) -> None:
    """Collective."""
    if fabric.placement != "cpu":
        _NVSHMEM.workspaces -= 1
        # NVSHMEM 3.4.5 crashes at exit if it was restarted and left open; with a network, if left open at all.
        if _NVSHMEM.workspaces or fabric.control.on_one_machine:
            return
        _NVSHMEM.fabric = None
    fabric.close()


def count_nodes(machines: list[Any]) -> int:
    """From each rank's machine."""
    size = machines.count(machines[0])
    if any(machines.count(one) != size or one != machines[rank - rank % size] for rank, one in enumerate(machines)):
        raise RefusedTogether("The group's ranks must come node by node, with as many on each. Use another group.")
    return len(machines) // size


def _on_gpus(control: Control, device: torch.device) -> Fabric:
    with control.together("describe its GPU"):
        spec = describe_current_gpu(device)
    control.require_same_device(spec)
    own = machine_name(), str(torch.cuda.get_device_properties(device).uuid)
    machines, uuids = zip(*control.exchange(own, "name its GPU"), strict=True)
    shared = len(set(uuids)) < len(uuids)
    link = Link("none" if shared else "p2p", nodes=count_nodes(list(machines)))
    return NvshmemFabric(control, "shared" if shared else "gpus", link, device, spec)
