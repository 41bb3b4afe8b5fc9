"""A fabric over a process group that is the user's own."""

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

# The fabrics of the open workspaces on the GPU. They share NVSHMEM, which serves one group at a time.
_ON_GPU: dict[Fabric, dist.ProcessGroup] = {}


def join_group(group: dist.ProcessGroup, device: torch.device, timeout_s: float, sizes: dict[str, Any]) -> Fabric:
    """Collective. The ranks must agree in `sizes`."""
    store, rank = dist.distributed_c10d._get_process_group_store(group), dist.get_rank(group)
    prefix = f"agg/workspace/{store.add(f'agg/workspaces/{rank}', 1)}"
    control = Control(rank, dist.get_world_size(group), timeout_s, dist.PrefixStore(prefix, store))
    control.require_same(sizes | {"device": device.type}, "workspaces")
    if device.type == "cpu":
        return InterpretingFabric(control, Link("none"))
    with control.together("join the group"):
        if any(other is not group for other in _ON_GPU.values()):
            raise BadInput("NVSHMEM serves one group at a time, and another has a workspace open. Close it first.")
    fabric = next(iter(_ON_GPU)).with_control(control) if _ON_GPU else _on_gpus(control, device)
    _ON_GPU[fabric] = group
    return fabric


def leave_group(fabric: Fabric) -> None:
    """Collective."""
    _ON_GPU.pop(fabric, None)
    if not _ON_GPU:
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
