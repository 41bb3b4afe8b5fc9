"""A modelled link: bytes queue for it at a fixed rate, and time that it sat idle is lost."""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.flags import FOR_LINK, Alarm, begin_add, finish_add, keep_waiting
from agg.kernels.instructions import LANES, any_thread, device_function, now_ns


class Pace(NamedTuple):
    free_at_ns: tl.tensor  # int64: when the link will have delivered all that is booked
    ns_per_byte: tl.tensor  # 0 on a link that is not paced


@device_function
def _cost_ns(pace: Pace, size_bytes: tl.tensor) -> tl.tensor:
    return (size_bytes.to(tl.float32) * pace.ns_per_byte).to(tl.int64) + 1


@device_function
def book_link(pace: Pace, size_bytes: tl.tensor) -> tl.tensor:
    """Queue bytes on the link, never from a time in the past. Returns the booking for `wait_for_link`."""
    lanes = tl.arange(0, LANES)
    booking = tl.full((LANES,), 0, tl.int64)
    if (pace.ns_per_byte > 0) & (size_bytes > 0):
        tl.atomic_max(pace.free_at_ns + lanes, now_ns(), mask=lanes == 0, sem="relaxed")
        booking = begin_add(pace.free_at_ns, _cost_ns(pace, size_bytes))
    return booking


@device_function
def wait_for_link(
    pace: Pace, booking: tl.tensor, size_bytes: tl.tensor, alarm: Alarm, peer: tl.tensor
) -> tl.tensor:
    """Hold copied bytes back until their booked arrival; False if the alarm came first."""
    healthy = tl.full((), True, tl.int1)
    if (pace.ns_per_byte > 0) & (size_bytes > 0):
        healthy = wait_for_time(finish_add(booking) + _cost_ns(pace, size_bytes), alarm, peer)
    return healthy


@device_function
def wait_for_time(arrival_ns: tl.tensor, alarm: Alarm, peer: tl.tensor) -> tl.tensor:
    since_ns = now_ns()
    healthy = tl.full((), True, tl.int1)
    while healthy & any_thread(now_ns() < arrival_ns):
        healthy = keep_waiting(alarm, since_ns, FOR_LINK, peer, 0)
    return healthy
