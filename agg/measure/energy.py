"""The energy of one call. NVML's counter is too slow for interleaved rounds, so the call runs alone for this."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from agg.fabric.base import Fabric
from agg.fabric.nvml import NvmlGpu

# The counter is read after each burst of calls.
_BURST_MS, _RUN_MS = 10, 600
_MOST_BURST_CALLS, _FEWEST_BURSTS, _MOST_BURSTS = 200, 5, 200


def measure_energy_mj(
    call: Callable[[], object], median_ms: float, fabric: Fabric, gpu: NvmlGpu | None
) -> float | None:
    """Collective: `median_ms` must be the same on every rank. None unless every rank has a counter that moves."""
    readable = gpu is not None and gpu.energy_mj() is not None
    if not all(fabric.control.exchange(readable, "find its energy counter")) or gpu is None:
        return None
    burst_calls = min(math.ceil(_BURST_MS / median_ms), _MOST_BURST_CALLS)
    bursts = min(max(_FEWEST_BURSTS, math.ceil(_RUN_MS / burst_calls / median_ms)), _MOST_BURSTS)
    counters_mj, previous = [], None
    for _ in range(bursts):
        for _ in range(burst_calls):
            call()
        end = torch.get_device_module(fabric.device).Event()
        end.record()
        if previous:
            fabric.synchronize(previous)
            counters_mj.append(gpu.energy_mj())
        previous = end
    fabric.synchronize()
    by_rank = fabric.control.exchange(_per_burst_mj(counters_mj), "read its energy counter")
    return round(statistics.mean(by_rank) / burst_calls, 4) if all(by_rank) else None


def _per_burst_mj(counters_mj: Sequence[int | None]) -> float | None:
    """Between the counter's steps, leaving out the first, which holds the time before the run."""
    known = [(burst, counter) for burst, counter in enumerate(counters_mj) if counter is not None]
    steps = [now for then, now in pairwise(known) if now[1] > then[1]][1:]
    if len(steps) < 2:
        return None
    (first_burst, first_mj), (last_burst, last_mj) = steps[0], steps[-1]
    return (last_mj - first_mj) / (last_burst - first_burst) if last_mj > first_mj else None
