"""One file over several operators, worlds and phases, on real ranks and on emulated ones."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from agg.benchmark.placements.peak import MaxClock
from agg.benchmark.placements.solo import SoloFabric
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.plan.settings import Settings, give
from agg.benchmark.plan.sweep import make_sweep
from agg.benchmark.records import store
from agg.benchmark.records.growing import GrowingFile
from agg.benchmark.report.labels import format_ms
from agg.benchmark.sweep.driver import run_sweep
from agg.benchmark.sweep.order import Order
from agg.benchmark.sweep.output import ResultsFile
from agg.benchmark.sweep.repro import stored_job
from agg.comm.bootstrap import Bootstrap
from agg.config.device import NOMINAL_H100
from tests.cli.invoke import invoke
from tests.commands import FEW_SMS, agg
from tests.one_rank import DEVICE, SPEC

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_sms")]
TINY = {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "activation_function": "gelu"}
SWEEP = ["sweep", "--placement", "cpu", "--model", "tiny.json", "--op", "ag-gemm,gemm-rs", "--backward"]
SWEEP += ["--tokens", "1", "--impls", "fused,serial,gather", "--iters", "1", "--resume", "--out", "run.json"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    (folder / "tiny.json").write_text(json.dumps(TINY))
    done = agg(*SWEEP, "--world", "1,2", cwd=folder, **FEW_SMS)
    assert (done.returncode, done.stderr.count("Saved run.json")) == (0, 1), done.stderr
    assert {line.split()[0][:5] for line in done.stderr.splitlines() if line[0] != "["} == {"World", "Saved"}
    return folder


@pytest.fixture
def in_a_copy(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))


def test_every_layer_is_checked_and_timed_in_every_world_and_phase(folder):
    run = store.load(folder / "run.json")
    assert len({(row.world, row.layer, row.phase) for row in run.rows if row.status == "ok"}) == 2 * 4 * 3
    assert {row.op: list(row.timings) for row in run.rows} == {
        "ag-gemm": ["fused", "gather", "serial"],
        "gemm-rs": ["fused", "serial"],
        "ag-wgrad": ["serial", "gather"],
        "wgrad": ["serial"],
    }
    assert (len(run.environment["ranks"]), len(run.environment["worlds"]["2"]["ranks"])) == (1, 2)
    assert "resumed" not in run.environment and sorted(os.listdir(folder)) == ["run.json", "tiny.json"]


def test_identical_rows_share_one_measurement(folder):
    rows = {row.id: row for row in store.load(folder / "run.json").rows}
    copies = [(row, rows[row.same_as]) for row in rows.values() if row.same_as]
    # Without a gate, each half of the MLP has the other's shape in its input's gradient.
    assert {copy.label for copy, _ in copies} == {"gpt2 mlp-down", "gpt2 mlp-down input-gradient"}
    assert all(copy.timings == first.timings and first.layer == "mlp" for copy, first in copies)


def test_the_report_sums_the_blocks_of_that_file(in_a_copy):
    rows = [row for row in store.load(Path("run.json")).rows if row.world == 2]
    unfused_ms = format_ms(sum(row.median_ms("serial") for row in rows))
    text = invoke("report", "run.json").out.partition("One block, forward + backward")[2]
    assert ["2", "1", unfused_ms] in [line.split()[:3] for line in text.splitlines()]
    assert invoke("report", "run.json", "--out", "report.html").status == 0
    assert f"<td>{unfused_ms}</td>" in Path("report.html").read_text()


def test_any_row_can_be_reproduced(folder):
    for row in store.load(folder / "run.json").rows:
        job = stored_job(row, None, {})
        [planned] = plan_rows(job, NOMINAL_H100, None)
        assert (job.op, job.world, planned.shape, list(job.impls)) == (
            row.op,
            row.world,
            row.shape,
            list(row.timings),
        )
        assert (planned.role.phase, planned.same_as) == (row.phase, None)


def test_a_resumed_sweep_runs_what_is_missing_and_renames_the_rest(in_a_copy):
    with open("run.json") as file:
        document = json.load(file)
    first, *kept = [row for row in document["rows"] if row["world"] == 1]
    with open("run.json", "w") as file:
        json.dump(document | {"rows": kept}, file)
    done = agg(*SWEEP, "--world", "1", cwd=os.getcwd(), **FEW_SMS)
    assert (done.returncode, done.stderr.splitlines()[0]) == (0, "Resuming: 11 of 12 rows are done."), done.stderr
    with open("run.json") as file:
        rows = json.load(file)["rows"]
    assert rows[0]["id"] + "-w1" == first["id"]
    assert rows[1:] == json.loads(json.dumps(kept).replace("-w1", ""))


def test_on_solo_one_process_runs_every_world_and_link(tmp_path):
    settings = Settings(placement="solo", op="gemm-rs", shapes=["8x16x8"], backward=True, impls=["serial"], iters=1)
    settings = replace(settings, options=(give("backend", "portable", "command-line", ""),))
    jobs, _ = make_sweep(settings.with_lists(world=[2, 4], link=["hbm", "nvlink4"]), {}, lambda: 1)
    order = Order(jobs, ResultsFile(tmp_path / "run.json"), max_clock=MaxClock(1980, "flag"))
    fabric = SoloFabric(Bootstrap.alone(20), 2, jobs[0].link, DEVICE, SPEC)
    run_sweep(order, fabric)
    rows = store.load(tmp_path / "run.json").rows
    assert (len(order.stages), {row.status for row in rows}) == (1, {"ok"})
    assert [(row.world, row.link, row.link_ms) for row in rows if row.phase == "forward"] == [
        (2, "hbm", None),
        (2, "nvlink4", pytest.approx(128 / 370e6)),
        (4, "hbm", None),
        (4, "nvlink4", pytest.approx(192 / 370e6)),
    ]


def test_a_world_that_the_sweep_lacks_is_not_dropped(in_a_copy):
    status, _, err = invoke(*SWEEP, "--world", "2")
    assert (status, "made with world 1, and this run has 2" in err) == (2, True)


def test_a_second_sweep_on_the_file_is_refused(in_a_copy, tmp_path):
    with GrowingFile(tmp_path / "copy" / "run.json").claimed():
        status, _, err = invoke(*SWEEP, "--world", "1,2")
    assert (status, "Another sweep is writing run.json" in err) == (2, True)
