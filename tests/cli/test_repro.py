"""Which row `agg repro` picks and what it asks the workers to run. The workers are stood in for."""

from pathlib import Path

import pytest

from agg.benchmark.plan.job import Method
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.records import store
from agg.benchmark.records.results import RowMethod
from agg.config.device import NOMINAL_H100
from agg.config.links import Link
from agg.config.options import as_stored
from tests.benchmark.records.samples import FORMAT_1, make_results, make_row
from tests.cli.invoke import invoke, planned_rows


class Workers:
    """Takes the order, saves `row` if there is one, and ends with `status`."""

    def __init__(self):
        self.job, self.row, self.status = None, make_row(), 0

    def __call__(self, order):
        self.job = order.job
        if self.row:
            order.output.save(make_results(self.row), whole=True)
        return self.status


@pytest.fixture
def workers(monkeypatch):
    workers = Workers()
    monkeypatch.setattr("agg.cli.repro.start", workers)
    return workers


@pytest.fixture(autouse=True)
def run_file(in_an_empty_folder):
    rows = [
        make_row(id="a"),
        make_row(id="b", n=64),
        make_row(id="c", n=64),
        make_row(id="d", m=4096, n=512, k=4096),
    ]
    store.save(make_results(*rows), Path("run.json"), overwrite=False)


@pytest.mark.parametrize(
    ("flags", "row_id"),
    [("--shape 4k", "d"), ("--shape 8000x1000x1000", "a"), ("--row c", "c"), ("--shape 8000x64x1000 --row b", "b")],
)
def test_one_row_is_chosen_by_shape_or_id(workers, flags, row_id):
    assert invoke("repro", "run.json", *flags.split()).status == 0
    assert [row.id for row in workers.job.rows] == [row_id]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "has 4 rows. Choose one with --row: a, b, c, d."),
        ("--shape 8000x64x1000", "has 2 rows that match --shape 8000x64x1000. Choose one with --row: b, c."),
        ("--shape 8000", "has no rows that match --shape 8000. Choose one with --row: a, b, c, d."),
        ("--shape 4k --row a", "has no rows that match --shape 4k and --row a."),
        ("--row a --out run.json --force", "is the file being reproduced"),
        ("--row a --timeout 0", "agg: timeout cannot be 0"),
    ],
)
def test_an_unclear_or_harmful_request_is_refused(workers, flags, message):
    status, _, err = invoke("repro", "run.json", *flags.split())
    assert (status, workers.job) == (2, None)
    assert message in err


def test_the_stored_row_wins_over_the_environment_and_the_defaults(workers):
    flags = ["--num-comm-sms", "61", "--num-intra-comm-sms", "5", "--no-rejoin", "--option", "num_stages=2"]
    options = planned_rows("--placement", "solo", "--shapes", "8000x1000x1000", *flags)[0]["options"]
    method = RowMethod(warmup=4, iters=7, check_calls=2, timeout_s=9.0)
    row = make_row({"fused": 1.0, "gemm": 1.0}, dtype="fp16", link="nvlink4", options=options, method=method)
    store.save(make_results(row), Path("one.json"), overwrite=False)
    assert invoke("repro", "one.json", AG_GEMM_INTRA_OVERRIDE_8000="3").status == 0
    job = workers.job
    [planned] = plan_rows(job, NOMINAL_H100, None)
    assert (as_stored(planned.options), set(planned.option_sources.values())) == (options, {"stored"})
    assert (job.dtype, job.world, job.placement, job.impls) == ("fp16", 8, "solo", ("fused", "gemm"))
    assert (job.link, job.method) == (Link("nvlink4", 7e9), Method(4, 7, 2, 9.0))


def test_a_real_row_of_format_1_can_still_be_planned(workers):
    assert invoke("repro", FORMAT_1, "--shape", "64").status == 0
    assert plan_rows(workers.job, NOMINAL_H100, None)[0].options.roles().comm_ctas == 2


def test_a_row_that_fails_now_is_still_compared(workers):
    workers.row, workers.status = make_row(status="failed", error="It was wrong."), 1
    status, out, _ = invoke("repro", "run.json", "--row", "a")
    assert status == 1
    assert "The new row failed: It was wrong." in out


def test_an_older_output_is_not_taken_for_a_run_that_saved_nothing(workers):
    assert invoke("repro", "run.json", "--row", "a", "--out", "again.json").err == "Saved again.json\n"
    workers.row, workers.status = None, 1
    assert invoke("repro", "run.json", "--row", "a", "--out", "again.json", "--force") == (1, "", "")


def test_a_row_from_a_gpu_is_refused_without_one():
    status, _, err = invoke("repro", "run.json", "--row", "a")
    assert status == 2
    assert "Row a cannot run here as stored" in err
    assert "needs an NVIDIA GPU" in err
