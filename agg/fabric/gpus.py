"""The `gpus` placement: one rank per GPU."""

import torch
import torch.distributed as dist

from agg.errors import BadInput
from agg.fabric.base import Gather
from agg.fabric.control import Control, RefusedTogether
from agg.fabric.cuda import take_gpu
from agg.fabric.groups import group_gather, group_reduce_scatter, start_group
from agg.fabric.nvshmem import NvshmemFabric
from agg.fabric.probe import can_access_peer
from agg.fabric.symmetric import Symmetric
from agg.plan.device import DeviceSpec
from agg.plan.job import Job


class GpusFabric(NvshmemFabric):
    def __init__(self, job: Job, control: Control) -> None:
        super().__init__(control, "gpus", job.link, *self._take_gpu(job, control))
        with self.blocking("starting NCCL"):
            start_group(control, self.device)
            # NCCL connects on first use, and blocks the host while it does.
            for shard_bytes in (16, 8 * 2**20):
                gathered = torch.zeros(self.world * shard_bytes, dtype=torch.uint8, device=self.device)
                group_gather(gathered.new_zeros(shard_bytes), gathered)
                partial = gathered.view(torch.bfloat16)
                group_reduce_scatter(partial, partial.new_zeros(shard_bytes // 2))

    def _take_gpu(self, job: Job, control: Control) -> tuple[torch.device, DeviceSpec]:
        with control.together("take its GPU"):
            device, spec = take_gpu(job, control.rank % (local_world := job.world // job.link.nodes))
            check_peer_access(device.index, local_world)
        check_distinct(control.exchange(str(torch.cuda.get_device_properties(device).uuid), "name its GPU"))
        return device, spec

    def own_gather(self, buffer: Symmetric) -> Gather:
        return group_gather

    def versions(self) -> dict[str, str]:
        return super().versions() | {"nccl": ".".join(map(str, torch.cuda.nccl.version()))}

    def close(self) -> None:
        super().close()
        with self.blocking("closing NCCL"):
            dist.destroy_process_group()


def check_peer_access(index: int, local_world: int) -> None:
    """NVSHMEM would end the process over it."""
    for peer in range(local_world):
        if peer != index and not can_access_peer(index, peer):
            raise BadInput(
                f"GPU {index} has no peer access to GPU {peer}. Choose GPUs that have it (nvidia-smi topo -p2p r) "
                "with CUDA_VISIBLE_DEVICES, or use --placement solo."
            )


def check_distinct(uuids: list[str]) -> None:
    """Two ranks on one GPU would take turns on it and report that as a link."""
    for rank, uuid in enumerate(uuids):
        if (first := uuids.index(uuid)) != rank:
            raise RefusedTogether(
                f"Ranks {first} and {rank} are on the same GPU. Give every rank the same "
                "CUDA_VISIBLE_DEVICES, or use --placement shared."
            )
