"""Each placement's all-to-all of rows."""

from collections.abc import Callable

import numpy as np
import torch

from agg.benchmark.operators.pipelined import prepare_arrivals, prepare_barrier
from agg.benchmark.placements.collectives import group_all_to_all
from agg.config.exchange_layout import Peer
from agg.ops.workspace import Workspace


class AllToAll:
    """`counts[s, r]` rows go from rank s to rank r. `sent` and `received` have them in the order of the ranks.

    `sent` lies in one of the workspace's buffers, where peers can read it. An emulated link charges `link_rows`.
    """

    def __init__(self, counts: np.ndarray, link_rows: int, buffer: int, workspace: Workspace) -> None:
        fabric = self._fabric = workspace.fabric
        self._counts, self._link_rows, self._buffer, self._workspace = counts, link_rows, buffer, workspace
        self._sends, self._receives = counts[fabric.rank].tolist(), counts[:, fabric.rank].tolist()
        self.sent = workspace.gathered(sum(self._sends), buffer=buffer)
        self.received = self.sent.new_zeros(sum(self._receives), workspace.k)
        # What `received` is to get from peers that are emulated.
        self.emulated = torch.zeros_like(self.received[: None if fabric.emulates_peers else 0])
        self._run = {"solo": self._prepare_emulated, "shared": self._prepare_pulls}.get(
            fabric.placement, self._prepare_library
        )()

    def __call__(self, sent: torch.Tensor) -> torch.Tensor:
        """Collective. Takes `self.sent`."""
        self._run()
        return self.received

    def _prepare_library(self) -> Callable[[], object]:
        def run() -> None:
            group_all_to_all(self.sent, self.received, self._sends, self._receives)

        with self._fabric.blocking("connecting its all-to-all"):  # NCCL does on first use, and blocks the host
            run()
        return run

    def _prepare_pulls(self) -> Callable[[], object]:
        fabric, barrier = self._fabric, prepare_barrier(self._workspace)
        buffers = self._workspace.peers[self._buffer, :, Peer.DATA.value].tolist()
        offsets = self._counts[:, : fabric.rank].sum(1) * self._workspace.k * self.sent.itemsize
        pulls = zip(buffers, offsets.tolist(), self.received.split(self._receives), strict=True)
        copies = [(address + offset, rows) for address, offset, rows in pulls if len(rows)]

        def run() -> None:
            barrier()
            for address, rows in copies:
                fabric.copy_from(address, rows)
            barrier()  # so that no rank overwrites what a peer still reads

        return run

    def _prepare_emulated(self) -> Callable[[], object]:
        """The copies run at full speed, and the stream then waits for the time at which the link would be done."""
        rank, row_bytes = self._fabric.rank, self._workspace.k * self.sent.itemsize
        around = [sum(self._receives[:rank]), self._receives[rank], sum(self._receives[rank + 1 :])]
        before, _, after = self.emulated.split(around)
        sources = before, self.sent.split(self._sends)[rank], after
        copies = [pair for pair in zip(self.received.split(around), sources, strict=True) if len(pair[0])]
        arrivals = prepare_arrivals(self._link_rows * row_bytes, self._workspace, 2)

        def run() -> None:
            for book in arrivals[:1]:
                book()
            for target, source in copies:
                target.copy_(source)
            for arrive in arrivals[1:]:
                arrive()

        return run
