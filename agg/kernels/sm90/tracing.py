"""A CTA's trace as its loader sees it, and its end. Without a `Trace` this compiles to nothing."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from agg.kernels.protocol.trace_events import CTA_SHIFT, DONE, TIME_SHIFT
from agg.kernels.sm90.instructions import lane, now_ns, store_word


class Trace(NamedTuple):
    events: gl.tensor
    per_cta: gl.tensor  # slots, of which the last is for the end


@gluon.jit
def _event(activity: gl.tensor) -> gl.tensor:
    return (now_ns() << TIME_SHIFT) | (gl.program_id(0) << CTA_SHIFT) | activity


@gluon.jit
def record_event(trace: Trace | None, recorded: gl.tensor, activity: gl.tensor) -> gl.tensor:
    """Returns how many this CTA has then recorded."""
    if trace is not None:
        place = trace.events + gl.program_id(0) * trace.per_cta + recorded
        store_word(place, _event(activity), (lane() == 0) & (recorded < trace.per_cta - 1))
        recorded += 1
    return recorded


@gluon.jit
def record_end(trace: Trace | None) -> None:
    """Of several warps' ends, the last stands."""
    if trace is not None:
        store_word(trace.events + (gl.program_id(0) + 1) * trace.per_cta - 1, _event(DONE), lane() == 0)
