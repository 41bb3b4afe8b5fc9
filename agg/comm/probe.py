"""Quick timings of a link or a call, from which all ranks take one decision."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from agg.comm.bootstrap import GivenUp
from agg.comm.fabric import Fabric
from agg.comm.out_of_memory import sharing_lack_of_memory
from agg.config.links import Measured

Call = TypeVar("Call", bound=Callable[[], object])

_SAMPLES = 7
# About a millisecond, in which the host queues a sample's work.
_HEAD_START_CYCLES = 2_000_000
# Enough that starting a copy is a few percent of its time on NVLink.
_LARGE_COPY_BYTES = 32 * 2**20
_SMALL_COPY_BYTES, _SMALL_COPIES = 16, 32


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


def measure_pairs(fabric: Fabric) -> list[dict[int, Measured]]:
    """Collective. For each rank, its link from each other rank of its node. Empty if memory is too short."""
    try:
        with sharing_lack_of_memory(fabric.bootstrap):
            buffer = fabric.allocate(2 * _LARGE_COPY_BYTES)
    except GivenUp:
        return []
    addresses, own = buffer.addresses.tolist(), []
    for step in range(1, fabric.local_world):
        peer = (fabric.local_rank + step) % fabric.local_world
        fabric.settle("measure its link")
        own.append((fabric.node_ranks[peer], _measure(fabric, addresses[peer], buffer.local[_LARGE_COPY_BYTES:])))
    fabric.free(buffer)
    by_rank = fabric.bootstrap.exchange(own, "measure its link")
    return [{peer: Measured(*figures) for peer, figures in sorted(theirs)} for theirs in by_rank]


def _measure(fabric: Fabric, source: int, target: torch.Tensor) -> Measured:
    small = target[:_SMALL_COPY_BYTES]

    def small_copies() -> None:
        for _ in range(_SMALL_COPIES):
            fabric.copy_from(source, small)

    large_s, small_s = median_s(lambda: fabric.copy_from(source, target), fabric), median_s(small_copies, fabric)
    return Measured(target.nbytes / large_s, small_s / _SMALL_COPIES * 1e6)


def measure_link(fabric: Fabric) -> Measured | None:
    """Collective. What the slowest rank gets from all its peers in turn, to two digits, which seldom vary."""
    pairs = measure_pairs(fabric) if fabric.local_world > 1 else []
    if not pairs:
        return None
    rate = min(statistics.harmonic_mean([link.bytes_per_s for link in links.values()]) for links in pairs)
    latency_us = max(link.latency_us for links in pairs for link in links.values())
    return Measured(float(f"{rate:.2g}"), float(f"{latency_us:.2g}"))
