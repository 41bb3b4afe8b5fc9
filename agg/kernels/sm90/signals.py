"""A warp's claims, waits and emulated link. Each ordering step names the hazard that it prevents."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import (
    LINK_CLOCK,
    Exchange,
)
from agg.kernels.protocol.signals import FOR_LINK, AbortFlag
from agg.kernels.sm90.instructions import (
    atomic,
    from_first_lane,
    lane,
    now_ns,
    pause,
    store_word,
)

# A wait this short does not look at the abort flag, which would double the time that each poll takes.
_BRIEF_NS = gl.constexpr(50_000)
# The emulated link's clock is finer than the GPU's, since a piece takes only some 20 ns.
_TICKS_PER_NS = gl.constexpr(4)


@gluon.jit
def keep_waiting(
    abort_flag: AbortFlag, since_ns: gl.tensor, CAUSE: gl.constexpr, peer: gl.tensor, block: gl.tensor
) -> gl.tensor:
    """False once this wait or any other has expired. The first to expire writes the report."""
    pause()
    healthy, waited_ns = gl.to_tensor(True), now_ns() - since_ns
    if from_first_lane((waited_ns > _BRIEF_NS).to(gl.int32)) != 0:
        expired = waited_ns > abort_flag.timeout_ms.to(gl.int64) * 1_000_000
        raised = from_first_lane(atomic("or.b32", abort_flag.raised, expired.to(gl.int32)))
        report = (gl.to_tensor(CAUSE).to(gl.int64) << 48) | (peer.to(gl.int64) << 32) | block
        store_word(abort_flag.report, report, expired & (raised == 0) & (lane() == 0))
        healthy = raised == 0
    return healthy


@gluon.jit
def patient(abort_flag: AbortFlag, TIMEOUTS: gl.constexpr) -> AbortFlag:
    """A wait outlasts those that it depends on, so the report names the rank that is really late."""
    return AbortFlag(abort_flag.raised, abort_flag.report, abort_flag.timeout_ms.to(gl.int64) * TIMEOUTS)


@gluon.jit
def is_unset(flag: gl.tensor, epoch: gl.tensor) -> gl.tensor:
    """Only this very epoch counts: a flag that the latest shapes lacked may be of any age."""
    return flag != epoch


@gluon.jit
def begin_claim(exchange: Exchange, COUNTER: gl.constexpr, claims: gl.tensor) -> gl.tensor:
    """Ask for the next number, which `from_first_lane` then gives. The last of a call's `claims` leaves a 0.

    Only a running warp holds work, so none waits on a CTA that is not resident.
    """
    return atomic("inc.u32", exchange.state + COUNTER, claims - 1)


@gluon.jit
def book_link(exchange: Exchange, link: EmulatedLink | None, size_bytes: gl.tensor) -> gl.tensor:
    """Queue bytes on an emulated link, never from a time in the past. Returns the booking for `wait_for_link`."""
    booking = gl.to_tensor(0).to(gl.int64)
    if link is not None:
        if size_bytes > 0:
            ticks = (size_bytes.to(gl.float32) * link.ns_per_byte * _TICKS_PER_NS).to(gl.int64) + 1
            atomic("max.u64", exchange.state + LINK_CLOCK, now_ns() * _TICKS_PER_NS)
            booking = atomic("add.u64", exchange.state + LINK_CLOCK, ticks) + ticks
    return booking


@gluon.jit
def wait_for_link(
    link: EmulatedLink | None, booking: gl.tensor, abort_flag: AbortFlag, peer: gl.tensor
) -> gl.tensor:
    """Hold a flag back until its bytes have crossed, and the latency has passed. False if the abort came first."""
    healthy = gl.to_tensor(True)
    if link is not None:
        since_ns = now_ns()
        due_ns = (booking.to(gl.uint64) // _TICKS_PER_NS).to(gl.int64) + link.latency_ns
        while healthy & (from_first_lane((now_ns() < due_ns).to(gl.int32)) != 0):
            healthy = keep_waiting(abort_flag, since_ns, FOR_LINK, peer, peer * 0)
    return healthy
