"""A modelled link: bytes queue for it at a fixed rate, and time that it sat idle is lost."""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.flags import FOR_LINK, Alarm, keep_waiting
from agg.kernels.instructions import any_thread, device_function, now_ns


class Pace(NamedTuple):
    free_at_ns: tl.tensor  # int64: when the link will have delivered all that is booked
    ns_per_row: tl.tensor  # 0 on a link that is not paced


@device_function
def book_link(pace: Pace, rows: tl.tensor) -> tl.tensor:
    """Queue `rows` on the link and return when they arrive. A booking never starts in the past."""
    cost_ns = (rows.to(tl.float32) * pace.ns_per_row).to(tl.int64) + 1
    tl.atomic_max(pace.free_at_ns, now_ns(), sem="relaxed")
    return tl.atomic_add(pace.free_at_ns, cost_ns, sem="relaxed") + cost_ns


@device_function
def wait_for_link(arrival_ns: tl.tensor, alarm: Alarm, peer: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Hold copied rows back until their booked arrival; False if the alarm came first."""
    deadline_ns = now_ns() + alarm.timeout_ns
    healthy = tl.full((), True, tl.int1)
    # A poll of the alarm takes about a microsecond, so the last two are spent on the clock alone.
    while healthy & any_thread(now_ns() < arrival_ns - 2000):
        healthy = keep_waiting(alarm, deadline_ns, FOR_LINK, peer, block)
    while healthy & any_thread(now_ns() < arrival_ns):
        pass
    return healthy
