"""The `shared` placement: every rank on one GPU, with its own part of the SMs under MPS."""

import os
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from agg.errors import BadInput
from agg.fabric import mps
from agg.fabric.control import Control
from agg.fabric.cuda import take_gpu
from agg.fabric.groups import start_group
from agg.fabric.nvshmem import NvshmemFabric
from agg.plan.device import DeviceSpec
from agg.plan.job import Job


class SharedFabric(NvshmemFabric):
    def __init__(self, job: Job, control: Control) -> None:
        super().__init__(control, "shared", job.link, *take_share(job, control))
        with self.blocking("starting gloo"):
            start_group(control, torch.device("cpu"))

    def close(self) -> None:
        super().close()
        dist.destroy_process_group()


def take_share(job: Job, control: Control) -> tuple[torch.device, DeviceSpec]:
    """Join the run's MPS daemon, which rank 0 starts if agg's launcher has not, and take the GPU through it."""
    control.require_one_machine("shared")
    folder = os.environ.get(mps.FOLDER_VARIABLE)
    with control.together("start MPS"):
        if control.rank == 0 and not folder:
            folder = str(mps.Daemon().folder)
    mps.join(Path(control.from_rank_zero(lambda: str(folder), "start MPS")), job.world)
    with control.together("take its part of the GPU"):
        device, spec = take_gpu(job, 0)
    with control.together("check MPS"):
        # One rank asks, because the daemon can drop a query that comes during another.
        if control.rank == 0 and not mps.has_clients(Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])):
            raise BadInput(
                "CUDA started without MPS, so the ranks would take turns on the GPU. "
                "Check that MPS works on this machine, or use --placement solo."
            )
    # Read again now that every rank's context has taken its memory.
    return device, replace(spec, memory_bytes=torch.cuda.mem_get_info(device)[0] // job.world)
