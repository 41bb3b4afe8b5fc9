"""Rounds of timed calls: every implementation once per round, in shuffled order."""

import math
import random
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from agg.fabric.control import Control
from agg.measure.stopwatch import Reading, Stopwatch
from agg.plan.job import Method

Calls = Mapping[str, Callable[[], object]]


@dataclass(frozen=True)
class Budget:
    """Rounds enough to fill `seconds`, within bounds."""

    seconds: float
    fewest: int
    most: int

    def rounds(self, round_s: float) -> int:
        return min(max(self.fewest, math.ceil(self.seconds / round_s)), self.most)


# Warm-up and sampling. A GPU under load takes most of a second to reach its sustained clock.
_BUDGETS = {
    "cuda": (Budget(1.0, 3, 2000), Budget(2.0, 30, 300)),
    "cpu": (Budget(0.0, 0, 0), Budget(0.0, 3, 3)),
}


@dataclass(frozen=True)
class Samples:
    warmup: int
    iters: int
    by_impl_ms: dict[str, list[float]]  # per round, the slowest rank's time


def measure(calls: Calls, stopwatch: Stopwatch, control: Control, method: Method, device_type: str) -> Samples:
    """Collective: the counts and the order are decided once, for all ranks."""
    shuffler = random.Random(control.from_rank_zero(lambda: secrets.randbits(62), "start timing"))
    warmup, iters = method.warmup, method.iters
    if warmup is None or iters is None:
        warmup_budget, iters_budget = _BUDGETS[device_type]
        round_s = 1.0
        if iters_budget.seconds:
            started = time.perf_counter()
            run_rounds(calls, stopwatch, shuffler, 3)
            round_s = max(control.exchange((time.perf_counter() - started) / 3, "finish its trial rounds"))
        warmup = warmup_budget.rounds(round_s) if warmup is None else warmup
        iters = iters_budget.rounds(round_s) if iters is None else iters
    # One unbroken run, so that the GPU does not cool between warming up and sampling.
    own_ms = run_rounds(calls, stopwatch, shuffler, warmup + iters)
    by_rank = control.exchange({name: times[warmup:] for name, times in own_ms.items()}, "finish timing")
    slowest = {
        name: [max(times) for times in zip(*(rank[name] for rank in by_rank), strict=True)] for name in calls
    }
    return Samples(warmup, iters, slowest)


def run_rounds(calls: Calls, stopwatch: Stopwatch, shuffler: random.Random, rounds: int) -> dict[str, list[float]]:
    """A round is read only after the next is queued, so the device never runs dry."""
    times_ms: dict[str, list[float]] = {name: [] for name in calls}
    unread: dict[str, Reading] = {}
    for index in range(rounds + 1):
        order = shuffler.sample(list(calls), len(calls)) if index < rounds else []
        queued = {name: stopwatch.time(calls[name]) for name in order}
        for name, read in unread.items():
            times_ms[name].append(read())
        unread = queued
    return times_ms
