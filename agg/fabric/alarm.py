"""The host's side of the kernels' deadlines."""

import torch

from agg.errors import KernelTimeout
from agg.kernels import flags

_WAITS = {
    flags.FOR_READERS.value: "rank {peer} to finish its previous call",
    flags.FOR_SHARD.value: "rank {peer} to offer its shard (row {block})",
    flags.FOR_ROWS.value: "row block {block}, from rank {peer}, to be copied",
    flags.FOR_LINK.value: "the paced link to deliver rank {peer}'s shard",
    flags.FOR_START.value: "rank {peer} to reach the start of a timed call",
    flags.FOR_BARRIER.value: "rank {peer} to reach a barrier",
    flags.FOR_TILES.value: "its other CTAs to finish their tiles",
    flags.FOR_HOST.value: "its own host to queue a timed call",
    flags.FOR_LANDING.value: "rank {peer}, on another node, to begin its call",
    flags.FOR_PUT.value: "rank {peer}, on another node, to send its shard (put {block})",
    flags.FOR_FORWARD.value: "the shard of rank {peer} to enter this node (put {block})",
    flags.FOR_PARTIAL.value: "rank {peer} to offer its partial sums (tile {block})",
    flags.FOR_NODES.value: "rank {peer}, on another node, to reach the start of a timed call",
}
# These are on a mailbox, and report a peer's index in its node.
_IN_NODE = [cause.value for cause in (flags.FOR_READERS, flags.FOR_SHARD, flags.FOR_START, flags.FOR_BARRIER)]


class HostAlarm:
    def __init__(self, device: torch.device, rank: int, timeout_s: float, first_in_node: int) -> None:
        self._rank, self._timeout_s, self._first_in_node = rank, timeout_s, first_in_node
        on_gpu = device.type == "cuda"
        self._raised = torch.zeros(1, dtype=torch.int32, device=device)
        self._report = torch.zeros(1, dtype=torch.int64, pin_memory=on_gpu)
        self._report_view = self._report.numpy()
        # Made now: while a kernel spins, an allocation could wait for it.
        self._one = torch.ones(1, dtype=torch.int32, pin_memory=on_gpu)
        self._side_stream = torch.cuda.Stream(device) if on_gpu else None

    @property
    def kernel_arguments(self) -> tuple[torch.Tensor, torch.Tensor, int]:
        return self._raised, self._report, round(self._timeout_s * 1000)

    def is_raised(self) -> torch.Tensor:
        """On the device, in stream order."""
        return self._raised != 0

    def rearm(self, timeout_s: float) -> None:
        """Only while every rank's device is idle. A workspace that saw the alarm must not be used again."""
        self._timeout_s = timeout_s
        self._raised.zero_()
        self._report.zero_()

    def check(self) -> None:
        """Raise the first expired wait, if there was one. Does not wait for the device."""
        if report := int(self._report_view[0]):
            peer = (report >> 32 & 0xFFFF) + (self._first_in_node if report >> 48 in _IN_NODE else 0)
            wait = _WAITS[report >> 48].format(peer=peer, block=report & 0xFFFFFFFF)
            raise KernelTimeout(f"Rank {self._rank} timed out (limit {self._timeout_s:g} s) waiting for {wait}.")

    def cancel_waits(self) -> None:
        """Make every kernel that is waiting, or still queued, give up and drain."""
        with torch.cuda.stream(self._side_stream):
            self._raised.copy_(self._one, non_blocking=True)
