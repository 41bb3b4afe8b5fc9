"""From the trace events that a traced launch leaves to spans of time."""

import itertools

import numpy as np
import torch

from agg.benchmark.records.trace import Span
from agg.kernels.protocol import trace_events as layout

_ACTIVITIES = {
    layout.WAITING.value: "wait",
    layout.STAGING.value: "stage",
    layout.COPYING.value: "copy",
    layout.PUTTING.value: "put",
    layout.RATE_LIMITED.value: "link",
    layout.COMPUTING.value: "compute",
    layout.SUMMING.value: "sum",
    layout.ALIGNING.value: "align",
}


def decode_trace_events(trace_events: torch.Tensor) -> list[Span]:
    """Each CTA's spans in order, timed from the first CTA's start. Its end, another warp's, may be early."""
    words = trace_events[trace_events != 0].cpu().numpy().view(np.uint64)
    cta_shift, time_shift = np.uint64(layout.CTA_SHIFT.value), np.uint64(layout.TIME_SHIFT.value)
    times = words >> time_shift << time_shift
    ctas, activities = (words - times) >> cta_shift, words % (np.uint64(1) << cta_shift)
    # A signed difference stays right when the clock's low bits wrap.
    elapsed_ns = (times - times[0]).view(np.int64) >> layout.TIME_SHIFT.value
    elapsed_us = (elapsed_ns - elapsed_ns.min()) / 1000
    order = np.argsort(ctas, kind="stable")
    in_order = zip(ctas[order].tolist(), activities[order].tolist(), elapsed_us[order].tolist(), strict=True)
    return [
        Span(cta, _ACTIVITIES[activity], start_us, max(start_us, end_us))
        for (cta, activity, start_us), (_, _, end_us) in itertools.pairwise(in_order)
        if activity != layout.DONE.value
    ]
