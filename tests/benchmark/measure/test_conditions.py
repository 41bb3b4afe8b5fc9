"""What a timed call meets: a cold cache, ranks that start together, and random operands."""

import time
from types import SimpleNamespace
from unittest import mock

import torch

from agg.benchmark.measure.stopwatch import DeviceStopwatch, HostStopwatch
from agg.benchmark.operators.ag_gemm import AgGemmTrial
from tests.benchmark.plan.planning import plan
from tests.comm.ranks import on_ranks
from tests.one_rank import make_workspace


def test_a_gpus_cache_is_evicted_and_its_ranks_meet_before_the_clock_starts(monkeypatch):
    l2_bytes, steps = 4096, []
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda device: SimpleNamespace(L2_cache_size=l2_bytes))
    monkeypatch.setattr("torch.cuda.Event", lambda **_: SimpleNamespace(record=lambda: steps.append("event")))
    monkeypatch.setattr("torch.zeros", lambda size, dtype, pin_memory: torch.empty(size, dtype=dtype))
    monkeypatch.setattr("torch.Tensor.amax", lambda tensor: steps.append(f"read {tensor.nbytes // l2_bytes} × L2"))
    monkeypatch.setattr(DeviceStopwatch, "_start_line", lambda self: lambda: steps.append("start line"))
    stopwatch = DeviceStopwatch(mock.Mock(device=torch.device("cpu")))
    stopwatch.time(lambda: steps.append("call"))
    assert (steps, stopwatch.cache) == (["read 3 × L2", "start line", "event", "call", "event"], "cold")


def test_a_rank_that_comes_late_is_waited_for_before_any_clock_starts(monkeypatch):
    steps = []
    monkeypatch.setattr(
        "agg.benchmark.measure.stopwatch.time", SimpleNamespace(perf_counter=lambda: steps.append("clock") or 0)
    )

    def body(bootstrap):
        time.sleep(0.1 * bootstrap.rank)
        steps.append("arrived")
        HostStopwatch(SimpleNamespace(bootstrap=bootstrap)).time(lambda: None)

    on_ranks(2, body)
    assert steps == ["arrived"] * 2 + ["clock"] * 4


def test_operands_are_normal_and_new_each_time():
    [row] = plan(shapes=["256x128x128"], world=2)
    trial = AgGemmTrial(row, make_workspace(2, 128, 128))
    trial.draw()
    a, weight = trial.a.clone(), trial.weight.clone()
    trial.draw()
    assert 0.9 < a.float().std() < 1.1 and 0.9 < weight.float().std() * 128**0.5 < 1.1
    assert (a != trial.a).float().mean() > 0.9 and (weight != trial.weight).float().mean() > 0.9
