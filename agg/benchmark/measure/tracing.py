"""From the trace events that a traced launch leaves to spans of time."""

import itertools

import numpy as np
import torch

from agg.benchmark.records.trace import Span
from agg.comm.fabric import Fabric
from agg.config.chunks import MAX_PUTS, ceil_div
from agg.config.options import LaunchOptions
from agg.kernels.portable.split_k import STRIPS
from agg.kernels.protocol import trace_events as layout
from agg.ops.ag_gemm.launch import chunks_of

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


def empty_trace_events(
    shard: torch.Tensor, out: torch.Tensor, options: LaunchOptions, fabric: Fabric
) -> torch.Tensor:
    cut = chunks_of(shard, options)
    chunks = (fabric.world - 1) * ceil_div(len(shard), cut.rows) * cut.segments
    tiles = ceil_div(out.shape[0], options.block_m) * ceil_div(out.shape[1], options.block_n)
    items = tiles + options.split_tiles * (options.split_parts + STRIPS.value)
    per_cta = 2 + layout.PER_PIECE.value
    slots = fabric.spec.sm_count * per_cta + chunks * layout.PER_CHUNK.value + items * layout.PER_TILE.value
    slots += (fabric.nodes - 1) * MAX_PUTS * layout.PER_PUT.value
    return torch.zeros(slots, dtype=torch.int64, device=fabric.device)


def decode_trace_events(trace_events: torch.Tensor) -> list[Span]:
    """Each CTA's spans in order, timed from the first CTA's start."""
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
        Span(cta, _ACTIVITIES[activity], start_us, end_us)
        for (cta, activity, start_us), (_, _, end_us) in itertools.pairwise(in_order)
        if activity != layout.DONE.value
    ]
