"""Flags between CTAs and between ranks, and waits on them that always end."""

from typing import NamedTuple

import triton.language as tl

from agg.config.exchange_layout import Wait
from agg.kernels.protocol.instructions import (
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

FOR_READERS = tl.constexpr(Wait.READERS.value)
FOR_ROWS = tl.constexpr(Wait.ROWS.value)
FOR_LINK = tl.constexpr(Wait.LINK.value)
FOR_START = tl.constexpr(Wait.START.value)
FOR_HOST = tl.constexpr(Wait.HOST.value)
FOR_BARRIER = tl.constexpr(Wait.BARRIER.value)
FOR_TILES = tl.constexpr(Wait.TILES.value)
FOR_LANDING = tl.constexpr(Wait.LANDING.value)
FOR_PUT = tl.constexpr(Wait.PUT.value)
FOR_NODES = tl.constexpr(Wait.NODES.value)
FOR_PARTIAL = tl.constexpr(Wait.PARTIAL.value)
FOR_TOKENS = tl.constexpr(Wait.TOKENS.value)

# A wait this short does not look at the abort flag, which would double the time that each poll takes.
_BRIEF_NS = tl.constexpr(50_000)


class AbortFlag(NamedTuple):
    """Raised by the first wait that expires, and never lowered."""

    raised: tl.tensor  # int32 on the device; every wait polls it
    report: tl.tensor  # int64 in host memory
    timeout_ms: tl.tensor


class SignalPad(NamedTuple):
    """For barriers. Peers write here and this rank polls, so that no poll crosses a link."""

    flags: tl.tensor
    peer_flags: tl.tensor  # per peer, the address of this rank's flag in that peer's pad
    world: tl.tensor  # the ranks of this node, which here go by their local index


@device_function
def begin_add(counter: tl.tensor, amount: tl.tensor) -> tl.tensor:
    """Add to a counter without stopping for the answer, which `finish_add` gives to every thread."""
    lanes = tl.arange(0, LANES)
    return tl.atomic_add(counter + lanes, amount, mask=lanes == 0, sem="relaxed")


@device_function
def finish_add(pending: tl.tensor) -> tl.tensor:
    return sum_of(tl.where(tl.arange(0, LANES) == 0, pending, 0))


@device_function
def is_raised(abort_flag: AbortFlag) -> tl.tensor:
    return tl.atomic_add(abort_flag.raised, 0, sem="relaxed") != 0


@device_function
def keep_waiting(
    abort_flag: AbortFlag,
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
        if any_thread(now_ns() - since_ns > abort_flag.timeout_ms.to(tl.int64) * 1_000_000 * patience):
            if tl.atomic_xchg(abort_flag.raised, 1, sem="relaxed") == 0:
                report = (tl.cast(cause, tl.int64) << 48) | (tl.cast(peer, tl.int64) << 32) | block
                tl.store(abort_flag.report, report)
        healthy = is_raised(abort_flag) == 0
    return healthy


@device_function
def wait_until(
    flag: tl.tensor,
    target: tl.tensor,
    abort_flag: AbortFlag,
    cause: tl.constexpr,
    SCOPE: tl.constexpr,
    PATIENCE: tl.constexpr,
) -> tl.tensor:
    """Acquire `flag` once it has reached `target`; False if the abort came first.

    Comparing the difference with zero stays right when the count wraps.
    """
    since_ns = now_ns()
    reached = tl.atomic_add(flag, 0, sem="acquire", scope=SCOPE) - target >= 0
    waiting = reached == 0
    while waiting:
        waiting = keep_waiting(abort_flag, since_ns, cause, 0, 0, PATIENCE)
        reached = tl.atomic_add(flag, 0, sem="acquire", scope=SCOPE) - target >= 0
        waiting = waiting & (reached == 0)
    return reached


@device_function
def _first_behind(signal_pad: SignalPad, count: tl.tensor) -> tl.tensor:
    """The lowest rank that has not yet posted `count`, or the world size if all have."""
    ranks = tl.arange(0, LANES)
    posted = load_acquire(signal_pad.flags + ranks, ranks < signal_pad.world, "sys")
    return lowest(tl.where(posted - count < 0, tl.minimum(ranks, signal_pad.world), signal_pad.world))


@device_function
def meet_neighbours(signal_pad: SignalPad, count: tl.tensor, abort_flag: AbortFlag, cause: tl.constexpr) -> None:
    """The `count`th barrier of this node's ranks."""
    ranks = tl.arange(0, LANES)
    flags = tl.load(signal_pad.peer_flags + ranks, mask=ranks < signal_pad.world, other=0)
    tl.debug_barrier()
    store_release_sys(flags, count, ranks < signal_pad.world)
    since_ns, late = now_ns(), _first_behind(signal_pad, count)
    healthy = tl.full((), True, tl.int1)
    while healthy & (late < signal_pad.world):
        healthy = keep_waiting(abort_flag, since_ns, cause, late, 0)
        late = _first_behind(signal_pad, count)
