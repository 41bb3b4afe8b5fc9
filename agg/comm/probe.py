"""Quick timings on a fabric, from which all ranks take one decision."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from agg.comm.fabric import Fabric

Call = TypeVar("Call", bound=Callable[[], object])

_SAMPLES = 7
# About a millisecond, in which the host queues a sample's work.
_HEAD_START_CYCLES = 2_000_000


def median_s(call: Callable[[], object], fabric: Fabric) -> float:
    return statistics.median(_sample_s(call, fabric) for _ in range(_SAMPLES))


def _sample_s(call: Callable[[], object], fabric: Fabric) -> float:
    if fabric.device.type != "cuda":
        started_s = time.perf_counter()
        call()
        return time.perf_counter() - started_s
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES)
    call()  # a collective one brings the ranks in step
    start.record()
    call()
    end.record()
    fabric.synchronize()
    return start.elapsed_time(end) / 1000


def fastest(calls: Sequence[Call], fabric: Fabric) -> Call:
    """Collective. By each call's slowest rank."""
    if len(calls) == 1:
        return calls[0]
    by_rank = fabric.bootstrap.exchange([median_s(call, fabric) for call in calls], "time a baseline's settings")
    slowest_s = [max(times_s) for times_s in zip(*by_rank, strict=True)]
    return calls[slowest_s.index(min(slowest_s))]
