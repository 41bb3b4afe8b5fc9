"""The `gpus` placement: one rank per GPU."""

import torch
import torch.distributed as dist

from agg.benchmark.placements.collectives import group_gather, group_reduce_scatter, start_group
from agg.benchmark.plan.job import Job
from agg.benchmark.plan.placement import check_gpu_count
from agg.comm.bootstrap import Bootstrap, RefusedTogether
from agg.comm.driver import describe_current_gpu
from agg.comm.fabric import Gather
from agg.comm.nvshmem import NvshmemFabric
from agg.comm.symmetric import Symmetric
from agg.comm.topology import can_access_peer, count_gpus
from agg.config.device import DeviceSpec
from agg.errors import BadInput


class GpusFabric(NvshmemFabric):
    def __init__(self, job: Job, bootstrap: Bootstrap) -> None:
        super().__init__(bootstrap, "gpus", job.link, *self._take_gpu(job, bootstrap))
        with self.blocking("starting NCCL"):
            start_group(bootstrap, self.device)
            # NCCL connects on first use, and blocks the host while it does.
            for shard_bytes in (16, 8 * 2**20):
                gathered = torch.zeros(self.world * shard_bytes, dtype=torch.uint8, device=self.device)
                group_gather(gathered.new_zeros(shard_bytes), gathered)
                partial = gathered.view(torch.bfloat16)
                group_reduce_scatter(partial, partial.new_zeros(shard_bytes // 2))

    def _take_gpu(self, job: Job, bootstrap: Bootstrap) -> tuple[torch.device, DeviceSpec]:
        with bootstrap.together("take its GPU"):
            device, spec = take_gpu(job, bootstrap.rank % (local_world := job.world // job.link.nodes))
            check_peer_access(device.index, local_world)
        check_distinct(bootstrap.exchange(str(torch.cuda.get_device_properties(device).uuid), "name its GPU"))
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


def take_gpu(job: Job, index: int) -> tuple[torch.device, DeviceSpec]:
    """Make the GPU current and describe it as this process sees it."""
    check_gpu_count(job, count_gpus())
    if not torch.cuda.is_available():
        raise BadInput(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build "
            "that the driver supports (scripts/run.sh --install-only --gpu), or use --placement cpu."
        )
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return device, describe_current_gpu(device)
