"""A rate-limited link has a latency, which a row stores and a later run keeps to."""

import json

import pytest

from agg.benchmark.plan.job import Job
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.records.planned import planned_record
from agg.benchmark.report.comparison import compare
from agg.benchmark.report.grid import as_text
from agg.benchmark.sweep.repro import stored_job
from agg.benchmark.sweep.resume import resumable
from agg.benchmark.tune.journal import new_search
from agg.config.device import NOMINAL_H100
from agg.config.shape import Shape
from agg.config.tuning_cache import key_of
from agg.errors import BadInput
from tests.benchmark.plan.planning import job_for
from tests.benchmark.records.samples import make_results, make_row
from tests.cli.invoke import invoke

SWEEP = ("sweep", "--dry-run", "--shapes", "4096", "--placement", "solo")


def dry_row(*flags):
    outcome = invoke(*SWEEP, *flags)
    assert outcome.status == 0, outcome.err
    [row] = json.loads(outcome.out)["rows"]
    return row


@pytest.mark.parametrize(
    ("text", "latency_us"),
    [("800ns", 0.8), ("1.1us", 1.1), ("3 \u00b5s", 3), ("3\u03bcs", 3), (".0011MS", 1.1), ("0", 0), ("100ms", 1e5)],
)
def test_every_unit_gives_microseconds(text, latency_us):
    assert dry_row("--link-latency", text)["link_latency_us"] == latency_us


@pytest.mark.parametrize(
    ("link", "gb_per_s"), [("nvlink3", 212), ("NVLink4-H800", 151), ("nvlink5", 670), ("pcie5", 40), ("7GB/s", 7)]
)
def test_a_rate_limited_link_has_its_rate_and_the_default_latency(link, gb_per_s):
    row = dry_row("--link", link)
    assert (row["link_bytes_per_s"], row["link_latency_us"]) == (gb_per_s * 1e9, 2.5)


def test_only_a_modelled_level_has_a_latency():
    assert "link_latency_us" not in dry_row("--link", "hbm")
    assert dry_row("--link", "hbm", "--nodes", "2")["link_latency_us"] == 2.5
    for flags in (("--link", "host"), ("--placement", "cpu")):
        outcome = invoke(*SWEEP, *flags, "--link-latency", "1us")
        assert (outcome.status, "is for a rate-limited link" in outcome.err) == (2, True)


@pytest.mark.parametrize("text", ["2.5", "-1us", "1s", "nanus", "", "2,5us", "101ms"])
def test_a_bad_latency_is_named(text):
    with pytest.raises(BadInput, match=f"--link-latency .*{text}.* Use 0"):
        job_for(link_latency=text)


def test_the_flag_wins_over_a_sweep_file(tmp_path):
    (path := tmp_path / "s.toml").write_text('link-latency = "4us"\n')
    assert dry_row(path)["link_latency_us"] == 4
    assert dry_row(path, "--link-latency", "1us")["link_latency_us"] == 1


def test_the_link_time_leaves_it_out():
    assert make_row(link_latency_us=1000.0).link_ms == pytest.approx(2)


@pytest.mark.parametrize(("stored", "again"), [(None, 0), (4.0, 4)])
def test_a_row_reproduces_with_its_own(stored, again):
    assert stored_job(make_row(link_latency_us=stored), None, {}).link.latency_us == again


def test_a_file_without_one_resumes_only_without_one(tmp_path):
    def resume(job: Job) -> None:
        rows = plan_rows(job, NOMINAL_H100, None)
        earlier = planned_record(job, rows[0]).model_copy(update={"link_latency_us": None})
        resumable(make_results(earlier), tmp_path, [job], rows)

    resume(job_for(link_latency="0"))
    with pytest.raises(BadInput, match=r"latency of 0us, and this run has 2\.5us. Add --link-latency 0us"):
        resume(job_for())


def test_a_comparison_matches_rows_across_latencies_and_says_so():
    compared = compare(make_results(make_row()), make_results(make_row(link_latency_us=2.5)), 0.05)
    text = as_text(compared.parts)
    assert len(compared.lines) == 1
    assert "link_latency_us: was 0.0, now 2.5" in text and "latency 2.5 µs" in text


def test_each_latency_has_its_own_winner_and_a_search_stores_it():
    problems = [
        job_for(link_latency=text).problem(Shape(4096, 512, 4096), NOMINAL_H100) for text in (None, "0", "9us")
    ]
    assert len({json.dumps(key_of(problem)) for problem in problems}) == 3
    assert [new_search("", None, problem).link_latency_us for problem in problems] == [2.5, 0, 9]
