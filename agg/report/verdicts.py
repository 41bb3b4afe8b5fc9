"""Whether a time has changed."""

import math
from typing import NamedTuple

from agg.records.intervals import relative_error
from agg.records.results import Timing

DEFAULT_THRESHOLD = 0.05


class Change(NamedTuple):
    verdict: str  # faster, slower, same or too noisy
    ratio: float  # new over old
    error: float | None  # of that ratio, at 95%; None without samples


def judge(old: Timing, new: Timing, threshold: float, use_samples: bool = True) -> Change:
    """Too noisy if the samples allow both no change and one of `threshold`. Otherwise the medians decide."""
    ratio, error = new.median_ms / old.median_ms, None
    if use_samples and old.samples_ms and new.samples_ms:
        error = math.hypot(relative_error(old.samples_ms), relative_error(new.samples_ms))
        low, high = ratio / (1 + error), ratio * (1 + error)
        if low <= 1 <= high and (high > 1 + threshold or low < 1 / (1 + threshold)):
            return Change("too noisy", ratio, error)
    if new.median_ms > old.median_ms * (1 + threshold):
        return Change("slower", ratio, error)
    return Change("faster" if old.median_ms > new.median_ms * (1 + threshold) else "same", ratio, error)
