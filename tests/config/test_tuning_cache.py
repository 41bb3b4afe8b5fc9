"""The tuning cache, and what sweeps take from it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import agg
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.records.planned import planned_record
from agg.benchmark.records.results import RowMethod
from agg.benchmark.sweep.resume import resumable
from agg.benchmark.sweep.tuned import tuned_for
from agg.config import tuning_cache
from agg.config.device import NOMINAL_H100
from agg.config.links import Link
from agg.config.options import as_stored
from agg.config.problem import Winner, fill_options
from agg.config.shape import Shape
from agg.config.tuning_cache import cache_folder
from agg.errors import BadInput
from agg.ops.ag_gemm.launch import all_gather_gemm
from agg.ops.ag_gemm.rules import AG_GEMM
from tests.benchmark.plan.planning import job_for
from tests.benchmark.records.samples import make_results
from tests.cli.invoke import invoke, planned_rows
from tests.commands import ROOT
from tests.one_rank import integers, make_workspace, offer

PROBLEM = job_for(shapes=["8192"]).problem(Shape(8192, 1024, 8192), NOMINAL_H100)
SEARCHED = {"backend": "portable", "num_comm_sms": 23, "group_m": 3, "num_stages": 6, "block_m": 128}
WINNER = as_stored(fill_options(PROBLEM, SEARCHED))
SOLO = ("--placement", "solo", "--shapes")


def store_winner(problem, options, warn):
    return tuning_cache.store_winner(problem, Winner(options, list(SEARCHED)), warn)


def look_up(problem, warn):
    winner = tuning_cache.look_up(problem, warn)
    return winner.options if winner else {}


@pytest.fixture(autouse=True)
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store_winner(PROBLEM, WINNER, pytest.fail)
    [path] = cache_folder().iterdir()
    return path


@pytest.mark.parametrize(
    "change",
    [
        {"device": replace(NOMINAL_H100, name="NVIDIA H200")},
        {"device": replace(NOMINAL_H100, sm_count=114)},
        {"placement": "gpus"},
        {"link": Link("hbm")},
        {"link": Link("nvlink4", 50e9)},
        {"world": 4},
        {"shape": Shape(8192, 1024, 4096)},
        {"dtype": "fp16"},
    ],
    ids=str,
)
def test_a_winner_for_anything_else_is_not_used(change):
    assert (look_up(PROBLEM, pytest.fail), look_up(PROBLEM._replace(**change), pytest.fail)) == (WINNER, {})


def test_a_winner_for_another_kernel_version_is_not_used(monkeypatch):
    monkeypatch.setattr(tuning_cache, "kernel_version", lambda: "another")
    assert look_up(PROBLEM, pytest.fail) == {}


def test_it_fills_only_what_was_left_open_and_only_for_its_shape():
    tuned, other = planned_rows(*SOLO, "8192,4096", "--option", "group_m=5")
    assert tuned["options"] == WINNER | {"group_m": 5}
    assert tuned["option_sources"] == dict.fromkeys(WINNER, "tuned") | {"group_m": "command-line"}
    assert "tuned" not in other["option_sources"].values()


def test_what_only_followed_from_the_winners_values_follows_the_users_instead():
    [row] = planned_rows(*SOLO, "8192", "--num-comm-sms", "64")
    assert row["options"] == as_stored(fill_options(PROBLEM, SEARCHED | {"num_comm_sms": 64}))
    assert [row["option_sources"][name] for name in ("group_m", "stage_helpers")] == ["tuned", "default"]


def test_a_sweep_from_before_the_tuning_still_resumes(tmp_path):
    job = job_for(shapes=["8192"], warmup=1, iters=1)
    method = RowMethod(warmup=1, warmup_end="fixed", iters=1, iters_end="fixed")
    done = {"status": "ok", "skipped": dict.fromkeys(job.impls, ""), "method": method}
    earlier = make_results(planned_record(job, plan_rows(job, NOMINAL_H100, None)[0]).model_copy(update=done))
    resumable(earlier, tmp_path, [job], plan_rows(job, NOMINAL_H100, None, tuned_for(job, NOMINAL_H100)))
    job = job_for(shapes=["8192"], warmup=1, iters=1, options={"group_m": 5})
    with pytest.raises(BadInput, match=r"group_m \d+ in row .* this run has 5"):
        resumable(earlier, tmp_path, [job], plan_rows(job, NOMINAL_H100, None, tuned_for(job, NOMINAL_H100)))


@pytest.mark.parametrize("flags", [("--option", "block_n=256"), ("--num-intra-comm-sms", "40")])
def test_a_winner_that_does_not_go_with_the_users_options_gives_way(flags):
    assert planned_rows(*SOLO, "8192", *flags) == planned_rows(*SOLO, "8192", *flags, "--no-tuned")


def test_the_operator_takes_open_options_from_it():
    workspace = make_workspace(2, 8, 16)
    store_winner(workspace.problem(AG_GEMM, Shape(16, 8, 16)), {"num_comm_sms": 4}, pytest.fail)
    a, weight, out = integers(16, 16), integers(8, 16), integers(16, 8)
    for options, count in ((agg.KernelOptions(), 4), (agg.KernelOptions(num_comm_sms=1), 1)):
        all_gather_gemm(offer(workspace, a), weight, out, workspace, options)
        assert workspace.launched().comm_ctas == count
        assert torch.equal(out.double(), a.double() @ weight.double().T)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: "",
        lambda text: "[]",
        lambda text: "\udcff",
        lambda text: text.replace('"group_m": 3', '"group_m": 0'),
        lambda text: text.replace('"group_m"', '"no_such_option"'),
        lambda text: text.replace('"num_comm_sms": 23', '"num_comm_sms": 500'),
        lambda text: text.replace("nominal H100", "another GPU"),
    ],
)
def test_a_damaged_entry_is_set_aside_with_one_warning(entry, damage):
    entry.write_text(damaged := damage(entry.read_text()), errors="surrogateescape")
    first, second = (invoke("sweep", "--dry-run", *SOLO, "8192") for _ in range(2))
    assert (first.status, first.out, "warning" in second.err) == (0, second.out, False)
    assert "is damaged" in first.err
    assert '"tuned"' not in first.out
    assert entry.with_suffix(".damaged").read_text(errors="surrogateescape") == damaged


def test_an_entry_from_a_newer_agg_is_left_in_place(entry):
    entry.write_text(json.dumps({"format": 2}))
    warnings = []
    assert (look_up(PROBLEM, warnings.append), entry.exists(), "newer agg" in warnings[0]) == ({}, True, True)


def test_concurrent_writers_lose_nothing_and_readers_see_whole_entries():
    def write(number):
        store_winner(PROBLEM, WINNER | {"group_m": number}, pytest.fail)
        store_winner(PROBLEM._replace(shape=Shape(number, 8, 8)), {"group_m": number}, pytest.fail)
        return look_up(PROBLEM, pytest.fail).keys()

    with ThreadPoolExecutor(8) as pool:
        assert all(names == WINNER.keys() for names in pool.map(write, range(1, 65)))
    found = [look_up(PROBLEM._replace(shape=Shape(number, 8, 8)), pytest.fail) for number in range(1, 65)]
    assert found == [{"group_m": number} for number in range(1, 65)]


def test_a_cache_that_cannot_be_written_is_a_warning(entry, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))
    warnings = []
    assert (store_winner(PROBLEM, WINNER, warnings.append), "XDG_CACHE_HOME" in warnings[0]) == (False, True)


@pytest.mark.parametrize(
    "change, counts",
    [
        (lambda agg: (agg / "kernels/protocol/signals.py").write_text("# another"), True),
        (lambda agg: (agg / "kernels/portable/added.py").touch(), True),
        (lambda agg: (agg / "kernels/protocol/signals.py").rename(agg / "kernels/protocol/signals2.py"), True),
        (lambda agg: (agg / "config/exchange_layout.py").write_text("# another"), True),
        (lambda agg: (agg / "config/names.py").write_text("# another"), False),
    ],
    ids=["edited in a subfolder", "added", "renamed", "the signals' layout", "no kernel's"],
)
def test_the_kernel_version_follows_the_kernels_files_wherever_they_are_installed(tmp_path, change, counts):
    for folder in ("kernels", "config"):
        shutil.copytree(ROOT / "agg" / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    change(tmp_path)
    assert tuning_cache.kernel_version().startswith(tuning_cache.source_digest(tmp_path)) != counts
