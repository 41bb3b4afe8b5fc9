"""An emulated link: bytes queue for it at a fixed rate, and time that it sat idle is lost.

A link that is not rate-limited is None, and all of this then compiles to nothing.
"""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.protocol.instructions import LANES, any_thread, device_function, now_ns
from agg.kernels.protocol.signals import FOR_LINK, AbortFlag, begin_add, finish_add, keep_waiting


class EmulatedLink(NamedTuple):
    free_at_ns: tl.tensor  # int64: when the link will have delivered all that is booked
    ns_per_byte: tl.tensor
    latency_ns: tl.tensor  # from a store until a peer can see it


@device_function
def _cost_ns(link: EmulatedLink, size_bytes: tl.tensor) -> tl.tensor:
    return (size_bytes.to(tl.float32) * link.ns_per_byte).to(tl.int64) + 1


@device_function
def book_link(link: EmulatedLink | None, size_bytes: tl.tensor) -> tl.tensor:
    """Queue bytes on the link, never from a time in the past. Returns the booking."""
    lanes = tl.arange(0, LANES)
    booking = tl.full((LANES,), 0, tl.int64)
    if link is not None:
        if size_bytes > 0:
            tl.atomic_max(link.free_at_ns + lanes, now_ns(), mask=lanes == 0, sem="relaxed")
            booking = begin_add(link.free_at_ns, _cost_ns(link, size_bytes))
    return booking


@device_function
def wait_for_link(
    link: EmulatedLink | None, booking: tl.tensor, size_bytes: tl.tensor, abort_flag: AbortFlag, peer: tl.tensor
) -> tl.tensor:
    """Hold copied bytes back until their booked arrival; False if the abort came first."""
    healthy = tl.full((), True, tl.int1)
    if link is not None:
        if size_bytes > 0:
            healthy = wait_for_time(finish_add(booking) + _cost_ns(link, size_bytes), abort_flag, peer)
    return healthy


@device_function
def wait_for_latency(link: EmulatedLink | None, abort_flag: AbortFlag, peer: tl.tensor) -> tl.tensor:
    """Once per hop, after its last byte; False if the abort came first."""
    healthy = tl.full((), True, tl.int1)
    if link is not None:
        healthy = wait_for_time(now_ns() + link.latency_ns, abort_flag, peer)
    return healthy


@device_function
def arrival_time(link: EmulatedLink | None, booking: tl.tensor, size_bytes: tl.tensor) -> tl.tensor:
    """When the link will have carried booked bytes, without its latency."""
    due_ns = tl.full((), 0, tl.int64)
    if link is not None:
        if size_bytes > 0:
            due_ns = finish_add(booking) + _cost_ns(link, size_bytes)
    return due_ns


@device_function
def signal_time(link: EmulatedLink | None, booking: tl.tensor, size_bytes: tl.tensor) -> tl.tensor:
    """When bytes that have just been stored may be signalled: the latency after both that and their arrival."""
    due_ns = tl.full((), 0, tl.int64)
    if link is not None:
        if size_bytes > 0:
            due_ns = tl.maximum(finish_add(booking) + _cost_ns(link, size_bytes), now_ns()) + link.latency_ns
    return due_ns


@device_function
def wait_for_signal_time(
    link: EmulatedLink | None, due_ns: tl.tensor, abort_flag: AbortFlag, peer: tl.tensor
) -> tl.tensor:
    healthy = tl.full((), True, tl.int1)
    if link is not None:
        healthy = wait_for_time(due_ns, abort_flag, peer)
    return healthy


@device_function
def wait_for_time(arrival_ns: tl.tensor, abort_flag: AbortFlag, peer: tl.tensor) -> tl.tensor:
    since_ns = now_ns()
    healthy = tl.full((), True, tl.int1)
    while healthy & any_thread(now_ns() < arrival_ns):
        healthy = keep_waiting(abort_flag, since_ns, FOR_LINK, peer, 0)
    return healthy
