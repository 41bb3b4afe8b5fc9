"""The `cpu` placement: processes that share memory and interpret the kernel."""

import os

import torch
import torch.distributed as dist

from agg.errors import AggError, first_line
from agg.fabric.base import Fabric, Gather
from agg.fabric.control import Control
from agg.fabric.groups import group_gather, start_group
from agg.fabric.memory import is_out_of_memory
from agg.fabric.probe import interpreter_device
from agg.fabric.symmetric import Symmetric
from agg.plan.job import Job
from agg.plan.links import Link


class InterpretingFabric(Fabric):
    placement = "cpu"

    def __init__(self, control: Control, link: Link) -> None:
        super().__init__(control, control.size, link, torch.device("cpu"), interpreter_device(control.size))
        control.require_one_machine(self.placement)

    def allocate(self, size_bytes: int) -> Symmetric:
        """Anonymous files, so that nothing is left behind however the run ends."""
        descriptor = os.memfd_create("agg")
        try:
            os.ftruncate(descriptor, size_bytes)
            paths = self.control.exchange(f"/proc/{os.getpid()}/fd/{descriptor}", "allocate a buffer")
            mapped = tuple(self._map(peer, path, size_bytes) for peer, path in enumerate(paths))
            self.control.barrier("map a buffer")
        finally:
            os.close(descriptor)
        return Symmetric(
            mapped[self.rank], torch.tensor([mapped[peer].data_ptr() for peer in self.node_ranks]), mapped
        )

    def _put_address(self, buffer: Symmetric, rank: int) -> int:
        return buffer.mapped[rank].data_ptr()

    def _map(self, peer: int, path: str, size_bytes: int) -> torch.Tensor:
        try:
            return torch.from_file(path, shared=True, size=size_bytes, dtype=torch.uint8)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            reason = first_line(error) if os.path.exists(path) else "that rank has stopped"
            raise AggError(f"Rank {self.rank} cannot map rank {peer}'s buffer: {reason}.") from None


class CpuFabric(InterpretingFabric):
    """With gloo for the baselines."""

    def __init__(self, job: Job, control: Control) -> None:
        super().__init__(control, job.link)
        with self.blocking("starting gloo"):
            start_group(control, self.device)

    def own_gather(self, buffer: Symmetric) -> Gather:
        return group_gather

    def close(self) -> None:
        dist.destroy_process_group()
