"""Energy per call, from a simulated counter that moves only every 100 ms."""

from types import SimpleNamespace

import pytest

from agg.measure.energy import measure_energy_mj
from tests.one_rank import AnyRank


def energy_mj(call_ms, counter_mj):
    """`counter_mj` takes the milliseconds of calls that have run."""
    calls = []
    gpu = SimpleNamespace(energy_mj=lambda: counter_mj(len(calls) * call_ms))
    return measure_energy_mj(lambda: calls.append(1), call_ms, AnyRank(2), gpu)


@pytest.mark.parametrize("call_ms", [0.02, 0.35, 12.2, 400])
def test_a_call_at_700_watts_takes_700_millijoules_per_millisecond(call_ms):
    assert energy_mj(call_ms, lambda ms: 10**9 + int(ms // 100) * 70_000) == pytest.approx(700 * call_ms, rel=0.03)


@pytest.mark.parametrize("counter_mj", [lambda ms: None, lambda ms: 5])
def test_a_counter_that_is_missing_or_stuck_gives_no_figure(counter_mj):
    assert energy_mj(1.0, counter_mj) is None


def test_without_nvml_nothing_more_is_run():
    assert measure_energy_mj(pytest.fail, 1.0, AnyRank(2), None) is None
