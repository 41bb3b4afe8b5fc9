"""How far a median can be trusted."""

import math
from collections.abc import Sequence

# By how much the range of so few samples must widen to reach 95%, if they are normal (Lord's range test).
_RANGE_FACTORS = {2: 12.7, 3: 2.6, 4: 1.4}


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """The median's 95% confidence interval, from order statistics, so it assumes no distribution.

    Up to eight samples it is their whole range, which under six gives less than 95%.
    """
    ordered = sorted(samples)
    outside = max(0, math.floor((len(ordered) + 1) / 2 - 0.98 * math.sqrt(len(ordered))) - 1)
    return ordered[outside], ordered[-1 - outside]


def relative_error(samples: Sequence[float]) -> float:
    """Half a 95% interval, as a share of its middle. Infinite for a single sample."""
    if len(samples) < 2:
        return math.inf
    low, high = median_interval(samples)
    return (high - low) / (high + low) * _RANGE_FACTORS.get(len(samples), 1)
