"""Quick timings, on ranks that are threads."""

from types import SimpleNamespace

from agg.comm import probe
from tests.comm.ranks import on_ranks


def test_all_ranks_take_the_call_whose_slowest_rank_is_fastest(monkeypatch):
    monkeypatch.setattr(probe, "median_s", lambda call, fabric: call[fabric.bootstrap.rank])
    calls = [(1, 9), (4, 5), (8, 2)]
    assert on_ranks(2, lambda bootstrap: probe.fastest(calls, SimpleNamespace(bootstrap=bootstrap))) == [(4, 5)] * 2
