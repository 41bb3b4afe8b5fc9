"""When a sweep looks for the maximum clock. The GPU and the workers are stood in for."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from agg.benchmark.placements.peak import MaxClock
from agg.benchmark.sweep import driver, start
from agg.benchmark.sweep.order import Order
from agg.benchmark.sweep.output import ResultsFile
from agg.config.device import NOMINAL_H100
from tests.benchmark.plan.planning import job_for

FLAG, READ, TYPED = MaxClock(1000, "flag"), MaxClock(1980, "cuda"), MaxClock(1500, "user")


@pytest.mark.parametrize(
    ("given", "readable", "expected"), [(FLAG, READ, [FLAG]), (None, READ, [READ]), (None, None, ["asked", TYPED])]
)
def test_the_user_is_asked_last_and_before_the_workers_start(tmp_path, monkeypatch, given, readable, expected):
    steps = []

    def run_workers(job, module, arguments, scratch):
        steps.append(pickle.loads(Path(arguments[0]).read_bytes())[0].max_clock)

    monkeypatch.setattr(start, "expected_device", lambda job, dry_run: NOMINAL_H100)
    monkeypatch.setattr(start, "find_max_clock", lambda index: readable)
    monkeypatch.setattr(start, "ask_max_clock", lambda: steps.append("asked") or TYPED)
    monkeypatch.setattr(start, "run_workers", run_workers)
    start.start(Order((job_for(shapes=["4096"]),), ResultsFile(tmp_path / "run.json"), max_clock=given))
    assert steps == expected


def test_a_worker_that_finds_no_clock_names_the_flag_and_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(driver, "find_max_clock", lambda index: None)
    fabric = SimpleNamespace(device=torch.device("cuda", 0))
    assert driver._max_clock(Order((job_for(),), ResultsFile(Path("run.json"))), fabric) is None
    assert "--max-clock-mhz" in capsys.readouterr().err
