"""The `cpu` placement: processes that share memory and interpret the kernel."""

import torch.distributed as dist

from agg.benchmark.placements.collectives import group_gather, start_group
from agg.benchmark.plan.job import Job
from agg.comm.bootstrap import Bootstrap
from agg.comm.fabric import Gather
from agg.comm.host_memory import InterpretingFabric
from agg.comm.symmetric import Symmetric


class CpuFabric(InterpretingFabric):
    """With gloo for the baselines."""

    def __init__(self, job: Job, bootstrap: Bootstrap) -> None:
        super().__init__(bootstrap, job.link)
        with self.blocking("starting gloo"):
            start_group(bootstrap, self.device)

    def own_gather(self, buffer: Symmetric) -> Gather:
        return group_gather

    def close(self) -> None:
        dist.destroy_process_group()
