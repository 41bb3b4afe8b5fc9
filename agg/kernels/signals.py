"""One-CTA kernels that order a stream against the peers, or against a paced link."""

import triton
import triton.language as tl

from agg.kernels.flags import FOR_BARRIER, Mailbox, make_alarm, post_to_all, wait_for_all
from agg.kernels.instructions import now_ns
from agg.kernels.pacing import wait_for_time
from agg.kernels.protocol import AT_BARRIER, BARRIERS


@triton.jit(do_not_specialize=["timeout_ms", "world"])
def barrier_kernel(
    state: tl.tensor, inbox: tl.tensor, outbox: tl.tensor,
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor, world: tl.tensor,
) -> None:  # fmt: skip
    mailbox = Mailbox(inbox, outbox, world)
    count = tl.load(state + BARRIERS) + 1
    post_to_all(mailbox, AT_BARRIER, count)
    wait_for_all(mailbox, AT_BARRIER, count, make_alarm(raised, report, timeout_ms), FOR_BARRIER)
    tl.store(state + BARRIERS, count)


@triton.jit(do_not_specialize=["timeout_ms", "step", "world"])
def shard_arrival_kernel(
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor,
    free_at_ns: tl.tensor, shard_ns: tl.tensor, step: tl.tensor, world: tl.tensor,
) -> None:  # fmt: skip
    """Step 0 books a paced link for all the peers' shards. Step s ends when the link has carried s of them."""
    to_come_ns = ((world - 1 - step) * shard_ns).to(tl.int64)
    if step == 0:
        tl.store(free_at_ns, now_ns() + to_come_ns)
    else:
        wait_for_time(tl.load(free_at_ns) - to_come_ns, make_alarm(raised, report, timeout_ms), step)
