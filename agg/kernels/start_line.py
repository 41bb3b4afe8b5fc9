"""The kernel that runs just before each timed call."""

import triton
import triton.language as tl

from agg.kernels.flags import FOR_HOST, FOR_START, Alarm, Mailbox, make_alarm, post_to_all, wait_for_all, wait_until
from agg.kernels.network import Place, meet_counterparts, node_size


@triton.jit(do_not_specialize=["timeout_ms", "rank", "world", "sample"])
def start_line_kernel(
    inbox: tl.tensor, outbox: tl.tensor,
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor,
    rank: tl.tensor, world: tl.tensor, network: tl.tensor | None, queued: tl.tensor, sample: tl.tensor,
    NVSHMEM: tl.constexpr,
) -> None:  # fmt: skip
    """Hold the stream until the host has queued all of `sample`, and then until every rank is here."""
    alarm = make_alarm(raised, report, timeout_ms)
    if wait_until(queued, sample, alarm, FOR_HOST, "sys", 1):
        mailbox = Mailbox(inbox, outbox, node_size(network, world))
        if network is not None:
            meet_counterparts(Place(network, rank, world, mailbox.world), sample, alarm, NVSHMEM)
            # A neighbour may itself be waiting for the rank that is late, and should be the one to name it.
            alarm = Alarm(raised, report, 2 * alarm.timeout_ns)
        post_to_all(mailbox, 0, sample)
        wait_for_all(mailbox, 0, sample, alarm, FOR_START)
