"""A sweep in which rank 1 goes wrong in another way in each row."""

import pytest

from tests.benchmark.sweep.faults import WITH_FAULTS
from tests.benchmark.sweep.faults import sitecustomize as faults
from tests.benchmark.sweep.outcome import outcome
from tests.commands import agg

pytestmark = pytest.mark.slow
REPORTS = {
    faults.STALE_BLOCK: ("fused had a rel_error", "before timing"),
    faults.NOT_A_NUMBER: ("fused left NaN", "before timing"),
    faults.WRONG_GATHER: ("fused gathered a wrong A", "before timing"),
    faults.WRONG_BASELINE: ("gemm left NaN", "before timing"),
    faults.LATE: ("fused had a rel_error", "after timing"),
    faults.BACK_TO_BACK: ("fused had a rel_error", "back-to-back"),
}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrong")
    shapes = [f"256x{n}x256" if n == faults.STALE_BLOCK else f"16x{n}x16" for n in (*REPORTS, faults.SLOW)]
    arguments = ["--placement", "cpu", "--shapes", ",".join(shapes), "--impls", "fused,gemm", "--out", "run.json"]
    done = agg("sweep", *arguments, "--warmup", 0, "--iters", 1, "--check-calls", 1, cwd=folder, **WITH_FAULTS)
    return outcome(done, folder / "run.json")


@pytest.fixture(scope="module")
def rows(sweep):
    return {row["n"]: row for row in sweep.rows}


@pytest.mark.parametrize("n", REPORTS)
def test_a_wrong_row_is_marked_failed_with_what_where_and_when(sweep, rows, n):
    what, when = REPORTS[n]
    error = rows[n]["error"]
    assert rows[n]["status"] == "failed"
    assert what in error and "rank 1" in error and when in error
    assert error in sweep.stdout


def test_wrong_rows_give_status_1_and_later_rows_still_run(sweep):
    assert sweep.status == 1
    assert [row["status"] for row in sweep.rows] == ["failed"] * len(REPORTS) + ["ok"]
    assert "Traceback" not in sweep.stderr and "agg: Rank" not in sweep.stderr


def test_a_row_that_is_wrong_from_the_start_is_not_timed(rows):
    assert "timings" not in rows[faults.STALE_BLOCK]


def test_a_failed_row_records_its_worst_error(rows):
    assert rows[faults.LATE]["rel_error"] > 4e-3


def test_a_slow_rank_sets_the_time_and_is_named(rows):
    timing = rows[faults.SLOW]["timings"]["gemm"]
    assert timing["median_ms"] >= faults.SLOW_S * 1000
    assert (timing["slowest_rank"], timing["rank_medians_ms"][1]) == (1, timing["median_ms"])
