"""How far a median can be trusted."""

import math
from collections.abc import Sequence


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """The median's 95% confidence interval, from order statistics, so it assumes no distribution.

    Up to eight samples it is their whole range, which under six gives less than 95%.
    """
    ordered = sorted(samples)
    outside = max(0, math.floor((len(ordered) + 1) / 2 - 0.98 * math.sqrt(len(ordered))) - 1)
    return ordered[outside], ordered[-1 - outside]


def relative_error(samples: Sequence[float]) -> float:
    """Half that interval, as a share of its middle."""
    low, high = median_interval(samples)
    return (high - low) / (high + low)
