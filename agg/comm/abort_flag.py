"""The host's side of the kernels' deadlines."""

import torch

from agg.config.exchange_layout import Wait
from agg.errors import KernelTimeout

_WAITS = {
    Wait.READERS: "rank {peer} to finish its previous call",
    Wait.ROWS: "rank {peer} to offer its shard (row {block})",
    Wait.LINK: "the rate-limited link to deliver rank {peer}'s shard",
    Wait.START: "rank {peer} to reach the start of a timed call",
    Wait.BARRIER: "rank {peer} to reach a barrier",
    Wait.TILES: "its other CTAs to finish their tiles",
    Wait.HOST: "its own host to queue a timed call",
    Wait.LANDING: "rank {peer}, on another node, to finish its previous call",
    Wait.PUT: "rank {peer}, on another node, to send its shard (put {block})",
    Wait.PARTIAL: "rank {peer} to offer its partial sums (row {block})",
    Wait.TOKENS: "rank {peer} to send its tokens to their experts",
    Wait.NODES: "rank {peer}, on another node, to reach the start of a timed call",
}
# These report a peer's index in its node.
_IN_NODE = (Wait.READERS, Wait.START, Wait.BARRIER)


class HostAbortFlag:
    def __init__(self, device: torch.device, rank: int, timeout_s: float, first_in_node: int) -> None:
        self._rank, self._timeout_s, self._first_in_node = rank, timeout_s, first_in_node
        on_gpu = device.type == "cuda"
        self.raised = torch.zeros(1, dtype=torch.int32, device=device)
        self.report = torch.zeros(1, dtype=torch.int64, pin_memory=on_gpu)
        self._report_view = self.report.numpy()
        # Made now: while a kernel spins, an allocation could wait for it.
        self._one = torch.ones(1, dtype=torch.int32, pin_memory=on_gpu)
        self._side_stream = torch.cuda.Stream(device) if on_gpu else None

    @property
    def timeout_ms(self) -> int:
        return round(self._timeout_s * 1000)

    def is_raised(self) -> torch.Tensor:
        """On the device, in stream order."""
        return self.raised != 0

    def rearm(self, timeout_s: float) -> None:
        """Only while every rank's device is idle. A workspace that saw the abort flag must not be used again."""
        self._timeout_s = timeout_s
        self.raised.zero_()
        self.report.zero_()

    def check(self) -> None:
        """Raise the first expired wait, if there was one. Does not wait for the device."""
        if report := int(self._report_view[0]):
            peer = (report >> 32 & 0xFFFF) + (self._first_in_node if report >> 48 in _IN_NODE else 0)
            wait = _WAITS[Wait(report >> 48)].format(peer=peer, block=report & 0xFFFFFFFF)
            raise KernelTimeout(f"Rank {self._rank} timed out (limit {self._timeout_s:g} s) waiting for {wait}.")

    def cancel_waits(self) -> None:
        """Make every kernel that is waiting, or still queued, give up and drain."""
        with torch.cuda.stream(self._side_stream):
            self.raised.copy_(self._one, non_blocking=True)
