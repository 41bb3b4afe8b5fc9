"""Sweeps with everything awkward about them: their shapes, their folder and their environment."""

import statistics

import pytest

from tests.benchmark.sweep.outcome import outcome
from tests.commands import AGG, FEW_SMS, agg, run

pytestmark = pytest.mark.slow
IMPLS = ["fused", "gemm", "gather", "serial", "copy", "copy-engine"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three ranks")
    # 1 and 129 rows per rank: in the second, tiles span two ranks' shards.
    arguments = ["--placement", "cpu", "--world", 3, "--shapes", "3x8x8,387x24x72", "--dtype", "fp16"]
    arguments += ["--impls", ",".join(IMPLS), "--warmup", 0, "--iters", 2, "--check-calls", 2]
    return outcome(agg("sweep", *arguments, "--out", "run.json", cwd=folder, **FEW_SMS), folder / "run.json")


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
    progress = ["[1/2] ag-gemm-3x8x8-fp16 ok", "[2/2] ag-gemm-387x24x72-fp16 ok"]
    assert sweep.stderr.splitlines() == [*progress, "Saved run.json"]


def test_new_processes_import_nothing_from_their_folder_and_leave_only_their_results(tmp_path):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "run.json").write_text("an earlier run")
    (tmp_path / "triton.py").write_text("raise SystemExit('imported from the current folder')")
    python, *module = AGG
    # -P keeps the current folder off the path, as the installed command does.
    command = [python, "-P", *module, "sweep", "--placement", "cpu", "--world", 1, "--shapes", 8, "--iters", 1]
    command += ["--impls", "fused", "--out", "run.json", "--force"]
    done = run(command, tmp_path, TMPDIR=str(tmp_path / "tmp"), PET_NNODES="2", **FEW_SMS)
    assert (done.returncode, done.stderr.splitlines()) == (0, ["[1/1] ag-gemm-8x8x8-bf16 ok", "Saved run.json"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.json", "tmp", "triton.py"]
    assert not list((tmp_path / "tmp").glob("agg-*"))
