"""Rounds of timed calls, with a stopwatch that reads whatever each call returns."""

import itertools
import time

import pytest

from agg.fabric.control import Control
from agg.measure.timing import measure
from agg.plan.job import Method
from tests.fabric.ranks import on_ranks

NAMES = ("fused", "gemm", "gather", "serial")


class ScriptedStopwatch:
    def time(self, call):
        elapsed_ms = call()
        return lambda: elapsed_ms


def timed(calls, control, device_type="cpu", **counts):
    return measure(calls, ScriptedStopwatch(), control, Method(**counts), device_type)


@pytest.mark.parametrize("iters", [1, 7])
def test_iters_gives_that_many_samples_after_the_warm_up(iters):
    samples = timed({"fused": itertools.count().__next__}, Control.alone(60), warmup=2, iters=iters)
    assert samples.by_impl_ms == {"fused": list(range(2, 2 + iters))}


def test_each_sample_is_that_rounds_slowest_rank():
    by_rank = [[1, 9, 1], [5, 2, 1], [2, 2, 7]]

    def body(control):
        return timed({"fused": iter(by_rank[control.rank]).__next__}, control, warmup=0, iters=3).by_impl_ms

    assert on_ranks(3, body) == [{"fused": [5, 9, 7]}] * 3


def test_rounds_are_interleaved_and_shuffled_alike_on_every_rank():
    def body(control):
        ran = []
        calls = {name: lambda name=name: ran.append(name) or NAMES.index(name) for name in NAMES}
        return ran, timed(calls, control, warmup=0, iters=200).by_impl_ms

    (ran, samples), (other_ran, _) = on_ranks(2, body)
    rounds = [ran[start : start + 4] for start in range(0, len(ran), 4)]
    assert ran == other_ran
    assert all(sorted(names) == sorted(NAMES) for names in rounds)
    assert {names[0] for names in rounds} == {names[-1] for names in rounds} == set(NAMES)
    assert samples == {name: [index] * 200 for index, name in enumerate(NAMES)}


def test_ranks_of_different_speeds_agree_on_the_number_of_rounds():
    def body(control):
        # Only the first rounds are slow, from which the counts are chosen.
        pauses = iter([0.05 * control.rank] * 3)
        return timed({"fused": lambda: time.sleep(next(pauses, 0)) or 1}, control, "cuda")

    fast, slow = on_ranks(2, body)
    assert fast == slow
    assert len(fast.by_impl_ms["fused"]) == fast.iters
