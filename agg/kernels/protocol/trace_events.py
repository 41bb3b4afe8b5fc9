"""Tracing: each CTA records the time whenever its activity changes. Without a buffer this compiles to nothing.

Every event has a slot of its own, so that none waits for a counter. A CTA fills its slots in rising order.
"""

from typing import NamedTuple

import triton.language as tl

from agg.config.chunks import MAX_SEGMENTS
from agg.kernels.protocol.instructions import device_function, now_ns

WAITING = tl.constexpr(1)
STAGING = tl.constexpr(2)  # the copy of the own shard into the own buffer
COPYING = tl.constexpr(3)
RATE_LIMITED = tl.constexpr(4)
COMPUTING = tl.constexpr(5)
SUMMING = tl.constexpr(6)  # a split tile, or waiting for its parts
ALIGNING = tl.constexpr(7)  # waiting for the wave
DONE = tl.constexpr(8)
PUTTING = tl.constexpr(9)

# The slots are: one per CTA for its start; these per put, per chunk and per tile; and one per CTA for its end.
PER_PUT = tl.constexpr(2)
PER_CHUNK = tl.constexpr(3)
PER_PARTIAL = tl.constexpr(4)  # per tile of a reduce-scatter
PER_STRIP = tl.constexpr(2)  # after those
PER_TILE = tl.constexpr(2 * MAX_SEGMENTS + 2)
# An event is: the time's low bits << TIME_SHIFT | CTA << CTA_SHIFT | activity.
TIME_SHIFT = tl.constexpr(16)
CTA_SHIFT = tl.constexpr(4)


class Trace(NamedTuple):
    events: tl.tensor | None
    end_slot: tl.tensor  # the first CTA's last slot


@device_function
def record_event(trace_events: tl.tensor | None, slot: tl.tensor, activity: tl.tensor) -> None:
    if trace_events is not None:
        tl.store(trace_events + slot, (now_ns() << TIME_SHIFT) | (tl.program_id(0) << CTA_SHIFT) | activity)
