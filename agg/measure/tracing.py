"""From the marks that a traced launch leaves to spans of time."""

import itertools

import numpy as np
import torch

from agg.fabric.base import Fabric
from agg.kernels import marks as layout
from agg.kernels.partials import STRIPS
from agg.ops.all_gather_gemm import chunks_of
from agg.plan.chunks import MAX_PUTS, ceil_div
from agg.plan.options import LaunchOptions
from agg.records.trace import Span

_ACTIVITIES = {
    layout.WAITING.value: "wait",
    layout.STAGING.value: "stage",
    layout.COPYING.value: "copy",
    layout.PUTTING.value: "put",
    layout.PACED.value: "link",
    layout.COMPUTING.value: "compute",
    layout.SUMMING.value: "sum",
    layout.ALIGNING.value: "align",
}


def empty_marks(shard: torch.Tensor, out: torch.Tensor, options: LaunchOptions, fabric: Fabric) -> torch.Tensor:
    cut = chunks_of(shard, options)
    chunks = (fabric.world - 1) * ceil_div(len(shard), cut.rows) * cut.segments
    tiles = ceil_div(out.shape[0], options.block_m) * ceil_div(out.shape[1], options.block_n)
    items = tiles + options.split_tiles * (options.split_parts + STRIPS.value)
    per_cta = 2 + layout.PER_PIECE.value
    slots = fabric.spec.sm_count * per_cta + chunks * layout.PER_CHUNK.value + items * layout.PER_TILE.value
    slots += (fabric.nodes - 1) * MAX_PUTS * layout.PER_PUT.value
    return torch.zeros(slots, dtype=torch.int64, device=fabric.device)


def decode_marks(marks: torch.Tensor) -> list[Span]:
    """Each CTA's spans in order, timed from the first CTA's start."""
    words = marks[marks != 0].cpu().numpy().view(np.uint64)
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
