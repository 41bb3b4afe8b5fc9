"""Symmetric memory on the host, for ranks that interpret the kernel."""

import os

import torch

from agg.comm.bootstrap import Bootstrap
from agg.comm.fabric import Fabric
from agg.comm.out_of_memory import is_out_of_memory
from agg.comm.symmetric import Symmetric
from agg.comm.topology import interpreter_device
from agg.config.links import Link
from agg.errors import AggError, first_line


class InterpretingFabric(Fabric):
    placement = "cpu"

    def __init__(self, bootstrap: Bootstrap, link: Link) -> None:
        super().__init__(bootstrap, bootstrap.size, link, torch.device("cpu"), interpreter_device(bootstrap.size))
        bootstrap.require_one_machine(self.placement)

    def allocate(self, size_bytes: int) -> Symmetric:
        """Anonymous files, so that nothing is left behind however the run ends."""
        descriptor = os.memfd_create("agg")
        try:
            os.ftruncate(descriptor, size_bytes)
            paths = self.bootstrap.exchange(f"/proc/{os.getpid()}/fd/{descriptor}", "allocate a buffer")
            mapped = tuple(self._map(peer, path, size_bytes) for peer, path in enumerate(paths))
            self.bootstrap.barrier("map a buffer")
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
