"""Flags between CTAs and between ranks, and waits on them that always end."""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.instructions import (
    LANES,
    any_thread,
    device_function,
    load_acquire,
    lowest,
    now_ns,
    pause,
    store_release_sys,
    sum_of,
)

# A mailbox has one row of flags per topic, and in each row one flag per rank of the node.
MAILBOX_ROW = tl.constexpr(64)
MAILBOX_TOPICS = 4

# What a wait was for. The alarm's report is: cause << 48 | peer << 32 | row block.
FOR_READERS = tl.constexpr(1)
FOR_SHARD = tl.constexpr(2)
FOR_ROWS = tl.constexpr(3)
FOR_LINK = tl.constexpr(4)
FOR_START = tl.constexpr(5)
FOR_HOST = tl.constexpr(6)
FOR_BARRIER = tl.constexpr(7)
FOR_TILES = tl.constexpr(8)
FOR_LANDING = tl.constexpr(9)
FOR_PUT = tl.constexpr(10)
FOR_FORWARD = tl.constexpr(11)
FOR_NODES = tl.constexpr(12)
FOR_PARTIAL = tl.constexpr(13)

# A wait this short does not look at the alarm, which would double the time that each poll takes.
_BRIEF_NS = tl.constexpr(50_000)


class Alarm(NamedTuple):
    """Raised by the first wait that expires, and never lowered."""

    raised: tl.tensor  # int32 on the device; every wait polls it
    report: tl.tensor  # int64 in host memory
    timeout_ns: tl.tensor


class Mailbox(NamedTuple):
    """Peers write here and this rank polls, so that no poll crosses a link."""

    inbox: tl.tensor
    outbox: tl.tensor  # per peer, the address of this rank's first flag in that peer's inbox
    world: tl.tensor  # the ranks of this node, which here go by their local index


@device_function
def make_alarm(raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor) -> Alarm:
    return Alarm(raised, report, timeout_ms.to(tl.int64) * 1_000_000)


@device_function
def begin_add(counter: tl.tensor, amount: tl.tensor) -> tl.tensor:
    """Add to a counter without stopping for the answer, which `finish_add` gives to every thread."""
    lanes = tl.arange(0, LANES)
    return tl.atomic_add(counter + lanes, amount, mask=lanes == 0, sem="relaxed")


@device_function
def finish_add(pending: tl.tensor) -> tl.tensor:
    return sum_of(tl.where(tl.arange(0, LANES) == 0, pending, 0))


@device_function
def is_raised(alarm: Alarm) -> tl.tensor:
    return tl.atomic_add(alarm.raised, 0, sem="relaxed") != 0


@device_function
def keep_waiting(
    alarm: Alarm,
    since_ns: tl.tensor,
    cause: tl.constexpr,
    peer: tl.tensor,
    block: tl.tensor,
    patience: tl.tensor = 1,
) -> tl.tensor:
    """False once this wait or any other has expired. The first to expire writes the report."""
    pause()
    healthy = tl.full((), True, tl.int1)
    if any_thread(now_ns() - since_ns > _BRIEF_NS):
        if any_thread(now_ns() - since_ns > patience * alarm.timeout_ns):
            if tl.atomic_xchg(alarm.raised, 1, sem="relaxed") == 0:
                report = (tl.cast(cause, tl.int64) << 48) | (tl.cast(peer, tl.int64) << 32) | block
                tl.store(alarm.report, report)
        healthy = is_raised(alarm) == 0
    return healthy


@device_function
def wait_until(
    flag: tl.tensor,
    target: tl.tensor,
    alarm: Alarm,
    cause: tl.constexpr,
    SCOPE: tl.constexpr,
    PATIENCE: tl.constexpr,
) -> tl.tensor:
    """Acquire `flag` once it has reached `target`; False if the alarm came first.

    Comparing the difference with zero stays right when the count wraps.
    """
    since_ns = now_ns()
    reached = tl.atomic_add(flag, 0, sem="acquire", scope=SCOPE) - target >= 0
    waiting = reached == 0
    while waiting:
        waiting = keep_waiting(alarm, since_ns, cause, 0, 0, PATIENCE)
        reached = tl.atomic_add(flag, 0, sem="acquire", scope=SCOPE) - target >= 0
        waiting = waiting & (reached == 0)
    return reached


@device_function
def _first_behind(mailbox: Mailbox, topic: tl.tensor, epoch: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The lowest wanted rank that has not yet posted `epoch`, or the world size if all have."""
    ranks = tl.arange(0, LANES)
    posted = load_acquire(mailbox.inbox + topic * MAILBOX_ROW + ranks, wanted, "sys")
    return lowest(tl.where(wanted & (posted - epoch < 0), ranks, mailbox.world))


@device_function
def wait_for_ranks(
    mailbox: Mailbox,
    topic: tl.tensor,
    epoch: tl.tensor,
    wanted: tl.tensor,
    alarm: Alarm,
    cause: tl.constexpr,
    block: tl.tensor,
) -> tl.tensor:
    """Acquire the post of `epoch` by each rank in the mask `wanted`; False if the alarm came first."""
    since_ns = now_ns()
    healthy = tl.full((), True, tl.int1)
    late = _first_behind(mailbox, topic, epoch, wanted)
    while healthy & (late < mailbox.world):
        healthy = keep_waiting(alarm, since_ns, cause, late, block)
        late = _first_behind(mailbox, topic, epoch, wanted)
    return healthy


@device_function
def wait_for_all(
    mailbox: Mailbox, topic: tl.constexpr, epoch: tl.tensor, alarm: Alarm, cause: tl.constexpr
) -> tl.tensor:
    return wait_for_ranks(mailbox, topic, epoch, tl.arange(0, LANES) < mailbox.world, alarm, cause, 0)


@device_function
def post_to_all(mailbox: Mailbox, topic: tl.tensor, epoch: tl.tensor) -> None:
    """Release `epoch` to every rank. The barrier puts all this CTA's accesses before the flag."""
    ranks = tl.arange(0, MAILBOX_ROW)
    present = ranks < mailbox.world
    flags = tl.load(mailbox.outbox + ranks, mask=present, other=0) + topic * MAILBOX_ROW * 4
    tl.debug_barrier()
    store_release_sys(flags, epoch, present)
