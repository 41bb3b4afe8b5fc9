"""How long to time: warm up to a steady clock, then sample until the medians are tight or the budget ends."""

import math
import statistics
from dataclasses import dataclass

from agg.benchmark.measure.monitor import Monitor
from agg.benchmark.measure.rounds import Calls, Rounds
from agg.benchmark.measure.stopwatch import Stopwatch
from agg.benchmark.plan.job import Method
from agg.benchmark.records.intervals import median_interval, relative_error
from agg.benchmark.records.results import GpuState, RowMethod, Timing
from agg.comm.bootstrap import Bootstrap

# The ranks decide after each window of about this length.
_WINDOW_S = 0.25
# The clock is steady when two windows in a row agree this well, and a median is tight within this error.
_STEADY, _TIGHT = 0.02, 0.005


@dataclass(frozen=True)
class Budget:
    """A phase may end once it has both its least time and its fewest rounds, and then ends at either most."""

    least_s: float
    most_s: float
    fewest: int
    most: int

    def is_met(self, seconds: float, rounds: int) -> bool:
        return rounds >= self.most or (seconds >= self.least_s and rounds >= self.fewest)

    def is_spent(self, seconds: float, rounds: int) -> bool:
        return rounds >= self.most or (seconds >= self.most_s and rounds >= self.fewest)


# Warm-up and sampling. Under load a GPU takes most of a second to meet its power cap, and then its clock swings.
_BUDGETS = {
    "cuda": (Budget(1.0, 3.0, 5, 100_000), Budget(1.0, 4.0, 20, 500)),
    "cpu": (None, Budget(0.0, 2.0, 3, 30)),
}


@dataclass(frozen=True)
class Measured:
    method: RowMethod
    timings: dict[str, Timing]
    gpu_states: list[GpuState]


def measure(
    calls: Calls, stopwatch: Stopwatch, bootstrap: Bootstrap, method: Method, device_type: str, monitor: Monitor
) -> Measured:
    """Collective, and the same on every rank."""
    warmup_budget, iters_budget = _BUDGETS[device_type]
    rounds = Rounds(calls, stopwatch, bootstrap, monitor)
    warmup_end: str | None = "fixed"
    iters_end = "fixed"
    if method.warmup is None:
        warmup_end = _warm_up(rounds, warmup_budget, monitor) if warmup_budget else None
    else:
        rounds.run(method.warmup)
    warmup = rounds.count
    monitor.restart()
    if method.iters is None:
        iters_end = _sample(rounds, iters_budget)
    else:
        rounds.run(method.iters)
    rounds.finish()
    own = {name: monitor.sm_clock_mhz_during(name) for name in calls}, monitor.state()
    clocks_mhz, states = zip(*bootstrap.exchange(own, "report its clocks"), strict=True)
    timings = {}
    for name, samples_ms in rounds.slowest_ms(warmup).items():
        medians_ms = [_median(rank[name][warmup:]) for rank in rounds.by_rank_ms]
        slowest = medians_ms.index(max(medians_ms))
        timings[name] = Timing(
            median_ms=_median(samples_ms),
            interval_ms=list(median_interval(samples_ms)),
            rank_medians_ms=medians_ms,
            slowest_rank=slowest,
            sm_clock_mhz=clocks_mhz[slowest][name],
            samples_ms=samples_ms,
        )
    done = RowMethod(
        warmup=warmup, warmup_end=warmup_end, iters=rounds.count - warmup, iters_end=iters_end,
        check_calls=method.check_calls, timeout_s=method.timeout_s, cache=stopwatch.cache,
    )  # fmt: skip
    return Measured(done, timings, [GpuState(rank=rank, **state) for rank, state in enumerate(states) if state])


def _median(times_ms: list[float]) -> float:
    return round(statistics.median(times_ms), 7)


def _window_rounds(rounds: Rounds) -> int:
    """At least two, since a window's last round is read only in the next."""
    return max(2, math.ceil(_WINDOW_S * (rounds.count - 1) / rounds.elapsed_s)) if rounds.count else 2


def _warm_up(rounds: Rounds, budget: Budget, monitor: Monitor) -> str:
    before_ms, before_mhz = 0.0, rounds.sm_clocks_mhz
    while True:
        first_round = rounds.count
        monitor.restart()
        rounds.run(_window_rounds(rounds))
        round_ms = sum(map(statistics.median, rounds.slowest_ms(first_round).values()))
        # Where NVML gives no clock, the calls' own times stand in for it.
        steady = all(
            abs((then_mhz / now_mhz if then_mhz and now_mhz else before_ms / round_ms) - 1) <= _STEADY
            for then_mhz, now_mhz in zip(before_mhz, rounds.sm_clocks_mhz, strict=True)
        )
        if steady and budget.is_met(rounds.elapsed_s, rounds.count):
            return "steady"
        if budget.is_spent(rounds.elapsed_s, rounds.count):
            return "budget"
        before_ms, before_mhz = round_ms, rounds.sm_clocks_mhz


def _sample(rounds: Rounds, budget: Budget) -> str:
    first_round, started_s = rounds.count, rounds.elapsed_s
    rounds.run(budget.fewest)
    while True:
        seconds, count = rounds.elapsed_s - started_s, rounds.count - first_round
        # Under six samples, a narrow range can be luck.
        tight = count > 6 and max(map(relative_error, rounds.slowest_ms(first_round).values())) <= _TIGHT
        if tight and budget.is_met(seconds, count):
            return "tight"
        if budget.is_spent(seconds, count):
            return "budget"
        rounds.run(min(_window_rounds(rounds), budget.most - count))
