"""The energy of one call. NVML's counter is too slow for interleaved rounds, so the call runs alone for this."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from agg.benchmark.placements.nvml import NvmlGpu
from agg.benchmark.polling import polling
from agg.comm.fabric import Fabric

_RUN_MS, _BURST_MS = 600, 10
# Two bursts are queued at a time, and must fit in the driver's launch queue.
_MOST_BURST_CALLS = 100
# The counter is read this often. A step that is located less well than the second would spoil the power.
_GAP_S, _LONGEST_GAP_S = 0.002, 0.02
# A host that spends more of the run queueing has let the GPU idle, and that energy is not the call's.
_MOST_QUEUEING = 0.8


def measure_energy_mj(
    call: Callable[[], object], median_ms: float, fabric: Fabric, gpu: NvmlGpu | None
) -> float | None:
    """Collective: `median_ms` must be the same on every rank. None unless every rank has a sound figure."""
    readable = gpu is not None and gpu.energy_mj() is not None
    if not all(fabric.bootstrap.exchange(readable, "find its energy counter")) or gpu is None:
        return None
    readings: list[tuple[float, int | None]] = []
    with polling(lambda: readings.append((time.perf_counter(), gpu.energy_mj())), _GAP_S):
        call_s = _run_alone(call, median_ms, fabric)
    power_mw = _power_mw(readings)
    by_rank = fabric.bootstrap.exchange(call_s and power_mw and call_s * power_mw, "read its energy counter")
    return round(statistics.mean(by_rank), 4) if all(by_rank) else None


def _run_alone(call: Callable[[], object], median_ms: float, fabric: Fabric) -> float | None:
    """The seconds per call, or None if the host could not keep the GPU busy."""
    burst_calls = min(math.ceil(_BURST_MS / median_ms), _MOST_BURST_CALLS)
    bursts = math.ceil(_RUN_MS / max(burst_calls * median_ms, _BURST_MS / 4))
    started_s, queueing_s, previous = time.perf_counter(), 0.0, None
    for _ in range(bursts):
        queueing_s -= time.perf_counter()
        for _ in range(burst_calls):
            call()
        queueing_s += time.perf_counter()
        end = torch.get_device_module(fabric.device).Event()
        end.record()
        if previous:
            fabric.synchronize(previous)
        previous = end
    fabric.synchronize()
    run_s = time.perf_counter() - started_s
    return run_s / (bursts * burst_calls) if queueing_s <= _MOST_QUEUEING * run_s else None


def _power_mw(readings: Sequence[tuple[float, int | None]]) -> float | None:
    """Between steps of the counter, so not from the time before the run, which its first step holds."""
    known = [(at_s, counter_mj) for at_s, counter_mj in readings if counter_mj is not None]
    steps = [now for then, now in pairwise(known) if now[1] > then[1] and now[0] - then[0] <= _LONGEST_GAP_S]
    if len(steps) < 3:
        return None
    (first_s, first_mj), (last_s, last_mj) = steps[0], steps[-1]
    return (last_mj - first_mj) / (last_s - first_s) if last_mj > first_mj else None
