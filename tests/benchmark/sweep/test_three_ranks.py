"""One sweep with everything awkward about it: its shapes, its folder and its environment."""

import statistics

import pytest

from tests.benchmark.sweep.outcome import outcome
from tests.commands import AGG, FEW_SMS, run

pytestmark = pytest.mark.slow
IMPLS = ["fused", "gemm", "gather", "serial", "copy", "copy-engine"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three ranks")
    (folder / "tmp").mkdir()
    (folder / "run.json").write_text("an earlier run")
    (folder / "triton.py").write_text("raise SystemExit('imported from the current folder')")
    return folder


@pytest.fixture(scope="module")
def sweep(folder):
    # 1 and 129 rows per rank: in the second, tiles span two ranks' shards.
    arguments = ["--placement", "cpu", "--world", 3, "--shapes", "3x8x8,387x24x72", "--dtype", "fp16"]
    arguments += ["--impls", ",".join(IMPLS), "--warmup", 0, "--iters", 2, "--check-calls", 2]
    python, *module = AGG
    # -P keeps the current folder off the path, as the installed command does.
    command = [python, "-P", *module, "sweep", *arguments, "--out", "run.json", "--force"]
    return outcome(run(command, folder, TMPDIR=str(folder / "tmp"), PET_NNODES="2", **FEW_SMS), folder / "run.json")


def test_ragged_rows_are_right_in_fp16(sweep):
    assert sweep.status == 0, sweep.stderr
    assert [(row["m"], row["dtype"], row["status"]) for row in sweep.rows] == [
        (3, "fp16", "ok"),
        (387, "fp16", "ok"),
    ]
    assert all(0 < row["rel_error"] <= 1e-3 for row in sweep.rows)
    assert all(row["method"]["check_calls"] == 2 for row in sweep.rows)


def test_every_implementation_has_as_many_samples_as_iters(sweep):
    for row in sweep.rows:
        assert {name: len(timing["samples_ms"]) for name, timing in row["timings"].items()} == dict.fromkeys(
            IMPLS, 2
        )
        for timing in row["timings"].values():
            assert timing["median_ms"] == pytest.approx(statistics.median(timing["samples_ms"]))


def test_a_good_run_reports_its_progress_and_nothing_else(sweep):
    assert sweep.stderr.splitlines() == ["[1/2] 3x8x8 ok", "[2/2] 387x24x72 ok", "Saved run.json"]


def test_a_run_leaves_only_its_results(sweep, folder):
    assert sorted(path.name for path in folder.iterdir()) == ["run.json", "tmp", "triton.py"]
    assert not list((folder / "tmp").glob("agg-*"))
