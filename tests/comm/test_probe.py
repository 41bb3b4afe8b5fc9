"""Quick timings, on ranks that are threads."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from agg.benchmark.measure.environment import describe
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.records.planned import planned_record
from agg.benchmark.records.results import Results, Timing
from agg.benchmark.sweep.driver import plan_together
from agg.benchmark.sweep.resume import resumable
from agg.comm import probe
from agg.comm.bootstrap import Bootstrap
from agg.comm.host_memory import InterpretingFabric
from agg.config.device import NOMINAL_H100
from agg.config.links import Link, Measured
from tests.benchmark.plan.planning import job_for
from tests.comm.ranks import on_ranks


def test_all_ranks_take_the_call_whose_slowest_rank_is_fastest(monkeypatch):
    monkeypatch.setattr(probe, "median_s", lambda call, fabric: call[fabric.bootstrap.rank])
    calls = [(1, 9), (4, 5), (8, 2)]
    assert on_ranks(2, lambda bootstrap: probe.fastest(calls, SimpleNamespace(bootstrap=bootstrap))) == [(4, 5)] * 2


class TimedFabric(InterpretingFabric):
    """A copy takes 2 µs and its bytes at 100 GB/s, but at 25 GB/s from rank 0 to rank 2."""

    def __init__(self, bootstrap, nodes=1):
        super().__init__(bootstrap, Link("p2p", nodes=nodes))

    def allocate(self, size_bytes):
        buffer = super().allocate(size_bytes)
        self.ranks_at = dict(zip(buffer.addresses.tolist(), self.node_ranks, strict=True))
        return buffer

    def copy_from(self, address, target):
        self.spent_s += 2e-6 + target.nbytes / (25e9 if (self.ranks_at[address], self.rank) == (0, 2) else 100e9)


@pytest.fixture
def counted_time(monkeypatch):
    def sample_s(call, fabric):
        fabric.spent_s = 0
        call()
        return fabric.spent_s

    monkeypatch.setattr(probe, "_sample_s", sample_s)


def test_every_rank_plans_for_what_the_slowest_one_receives(counted_time):
    """Rank 2 takes a shard at 25 GB/s and one at 100, which is both at 40."""
    assert on_ranks(3, lambda bootstrap: probe.measure_link(TimedFabric(bootstrap))) == [Measured(40e9, 2.0)] * 3


def test_pairs_are_measured_within_each_node(counted_time):
    pairs = on_ranks(4, lambda bootstrap: probe.measure_pairs(TimedFabric(bootstrap, nodes=2)))[0]
    assert [list(links) for links in pairs] == [[1], [0], [3], [2]]
    assert pairs[3][2] == pytest.approx((100e9, 2), rel=0.01)
    assert on_ranks(2, lambda bootstrap: probe.measure_link(TimedFabric(bootstrap, nodes=2))) == [None, None]


def test_a_rank_without_memory_for_it_leaves_the_link_unmeasured_on_all():
    def measure(bootstrap):
        fabric = TimedFabric(bootstrap)
        if bootstrap.rank:
            fabric.allocate = lambda size_bytes: bytearray(2**60)
        return probe.measure_link(fabric)

    assert on_ranks(2, measure) == [None, None]


def test_a_sweep_stores_the_measured_link_and_plans_as_for_an_emulated_one_of_its_rate():
    request = {"world": 8, "shapes": ["8192x3584x8192"], "options": {"backend": "portable"}, "tuned": False}
    job, fabric = job_for(gpus=8, **request), InterpretingFabric(Bootstrap.alone(1), Link("p2p"))
    fabric.spec = NOMINAL_H100
    [unmeasured] = plan_together(job, fabric)
    fabric.link = replace(fabric.link, measured=Measured(25e9, 3.0))
    [emulated] = plan_rows(job_for(link="25GB/s", **request), NOMINAL_H100, None)
    assert plan_together(job, fabric)[0].options == emulated.options != unmeasured.options
    assert describe(fabric)["measured_link"] == {"bytes_per_s": 25e9, "latency_us": 3.0}


def test_a_sweep_resumes_although_its_link_now_measures_otherwise(tmp_path):
    job = job_for(gpus=8, shapes=["8192x3584x8192"], impls=["fused"], options={"backend": "portable"})
    then, now = (
        plan_rows(job.measured_as(Link("p2p", measured=Measured(rate, 2.0))), NOMINAL_H100, None)
        for rate in (25e9, 390e9)
    )
    assert then[0].options != now[0].options
    row = planned_record(job, then[0]).model_copy(
        update={"status": "ok", "timings": {"fused": Timing(median_ms=1.0)}}
    )
    assert resumable(Results(environment={}, rows=[row]), tmp_path, [job], now).rows == [row]
