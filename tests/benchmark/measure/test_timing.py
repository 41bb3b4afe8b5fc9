"""Rounds of timed calls, on a simulated GPU: each call returns its own time, and the clock moves by that much."""

import itertools
import random
import threading
from types import SimpleNamespace

import pytest

from agg.benchmark.measure.monitor import Monitor
from agg.benchmark.measure.timing import measure
from agg.benchmark.plan.job import Method
from agg.comm.bootstrap import Bootstrap
from tests.comm.ranks import on_ranks

NAMES = ("fused", "gemm", "gather", "serial")


class Clock(threading.local):
    """Each rank is a thread, and has its own."""

    now_s = 0.0


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    ScriptedStopwatch.clock = clock = Clock()
    monkeypatch.setattr("agg.benchmark.measure.rounds.time", SimpleNamespace(perf_counter=lambda: clock.now_s))
    return clock


class ScriptedStopwatch:
    cache = "scripted"

    def __init__(self, monitor):
        self.monitor = monitor

    def time(self, call):
        """NVML is read once while the host waits for the call."""
        elapsed_ms = call()
        self.clock.now_s += elapsed_ms / 1000
        return lambda: self.monitor.read() or elapsed_ms


def gpu_with(sm_clock_mhz, throttle_reasons=list):
    return SimpleNamespace(
        sm_clock_mhz=sm_clock_mhz,
        throttle_reasons=throttle_reasons,
        memory_clock_mhz=lambda: 2619,
        power_w=lambda: 690,
    )


def timed(calls, bootstrap=None, gpu=None, **counts):
    monitor = Monitor(gpu)
    return measure(
        calls, ScriptedStopwatch(monitor), bootstrap or Bootstrap.alone(60), Method(**counts), "cuda", monitor
    )


def samples(measured):
    return {name: timing.samples_ms for name, timing in measured.timings.items()}


@pytest.mark.parametrize("iters", [1, 7])
def test_warmup_and_iters_fix_the_counts_exactly(iters):
    calls = itertools.count(1)
    measured = timed({"fused": calls.__next__}, warmup=2, iters=iters)
    assert samples(measured) == {"fused": list(range(3, 3 + iters))}
    assert next(calls) == 3 + iters
    method = measured.method
    assert (method.warmup, method.iters, method.warmup_end, method.iters_end) == (2, iters, "fixed", "fixed")


def test_each_sample_is_that_rounds_slowest_rank_and_the_slowest_of_all_is_named():
    by_rank = [[1, 9, 1], [5, 4, 1], [2, 2, 7]]

    def body(bootstrap):
        return timed({"fused": iter(by_rank[bootstrap.rank]).__next__}, bootstrap, warmup=0, iters=3).timings[
            "fused"
        ]

    for timing in on_ranks(3, body):
        assert (timing.samples_ms, timing.median_ms) == ([5, 9, 7], 7)
        assert (timing.rank_medians_ms, timing.slowest_rank) == ([1, 4, 2], 1)


def test_rounds_are_interleaved_and_shuffled_alike_on_every_rank():
    def body(bootstrap):
        ran = []
        calls = {name: lambda name=name: ran.append(name) or 1 + NAMES.index(name) for name in NAMES}
        return ran, samples(timed(calls, bootstrap, warmup=0, iters=200))

    (ran, times), (other_ran, _) = on_ranks(2, body)
    rounds = [ran[start : start + 4] for start in range(0, len(ran), 4)]
    assert ran == other_ran
    assert all(sorted(names) == sorted(NAMES) for names in rounds)
    assert {names[0] for names in rounds} == {names[-1] for names in rounds} == set(NAMES)
    assert times == {name: [1 + index] * 200 for index, name in enumerate(NAMES)}


def test_one_implementation_timed_first_and_last_takes_the_same_on_a_gpu_that_slows_down(clock):
    def call():
        return 2 + clock.now_s / 4

    timings = timed({"first": call, "between": call, "last": call}, warmup=0, iters=200).timings
    assert timings["first"].samples_ms[-1] > 1.15 * timings["first"].samples_ms[0]
    assert timings["first"].median_ms == pytest.approx(timings["last"].median_ms, rel=1e-3)


@pytest.mark.parametrize("has_nvml", [True, False])
def test_no_sample_is_taken_until_the_clock_has_settled(clock, has_nvml):
    def clock_mhz():
        return max(1400, 1980 - 300 * clock.now_s)

    measured = timed({"fused": lambda: 7000 / clock_mhz()}, gpu=gpu_with(clock_mhz) if has_nvml else None)
    assert (measured.method.warmup_end, set(samples(measured)["fused"])) == ("steady", {5})


def test_a_clock_that_never_settles_ends_the_warm_up_by_its_budget(clock):
    method = timed({"fused": lambda: 5}, gpu=gpu_with(lambda: 1980 * 0.8**clock.now_s)).method
    assert method.warmup_end == "budget"
    assert 3000 <= method.warmup * 5 <= 3300


@pytest.mark.parametrize(
    ("noise", "end", "least_s", "most_s"), [(0, "tight", 1, 1.3), (0.028, "tight", 1.3, 4), (0.3, "budget", 4, 4.3)]
)
def test_noisier_times_get_more_samples_up_to_a_budget(noise, end, least_s, most_s):
    draw = random.Random(0)
    measured = timed({"fused": lambda: 10 * draw.lognormvariate(0, noise)}, warmup=0)
    low, high = measured.timings["fused"].interval_ms
    assert (measured.method.iters_end, high - low <= 0.101) == (end, end == "tight")
    assert least_s <= sum(samples(measured)["fused"]) / 1000 <= most_s


def test_very_short_and_very_long_calls_get_a_bounded_number_of_samples():
    assert [timed({"fused": lambda ms=ms: ms}, warmup=0).method.iters for ms in (0.01, 60_000)] == [500, 20]


def test_ranks_with_their_own_speeds_noise_and_clocks_decide_alike(clock):
    def body(bootstrap):
        draw, slow = random.Random(bootstrap.rank), bootstrap.rank
        gpu = gpu_with(lambda: max(1400, 1980 - 300 * clock.now_s)) if slow else None
        return timed({"fused": lambda: 1 + slow * draw.uniform(5, 15)}, bootstrap, gpu)

    fast, slow = on_ranks(2, body)
    assert fast == slow
    assert len(samples(fast)["fused"]) == fast.method.iters


def test_throttling_during_the_samples_is_recorded_with_each_implementations_clock(clock):
    last = []
    calls = {name: lambda name=name: last.append(name) or 100 for name in ("fused", "gemm")}
    # A call is read one round after it was queued.
    read = itertools.count()
    gpu = gpu_with(
        lambda: {"fused": 1400, "gemm": 1600}[last[next(read)]],
        lambda: ["hardware thermal"] if clock.now_s > 1.5 else ["power cap"] if clock.now_s < 0.5 else [],
    )
    measured = timed(calls, gpu=gpu, warmup=3, iters=7)
    assert [timing.sm_clock_mhz for timing in measured.timings.values()] == [1400, 1600]
    [state] = measured.gpu_states
    assert (state.throttle_reasons, state.lowest_sm_clock_mhz, state.power_w) == (["hardware thermal"], 1400, 690)
    assert samples(measured)["fused"] == [100] * 7
