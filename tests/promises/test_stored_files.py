"""One file of each kind that release b3718b9 stored opens whole. Its own code wrote them: never edit one.

The listing and the cache's entry are of the nominal H100. released_program.py loads the layers' state.
"""

import csv
import json
import shutil

import pytest

from agg.benchmark.records import store
from agg.benchmark.records.devices import read_devices
from agg.benchmark.records.trace import load_trace
from agg.config import tuning_cache
from tests.benchmark.records.test_store import holds
from tests.cli.invoke import invoke
from tests.commands import ROOT, agg

DATA = ROOT / "tests" / "data"
SWEEP = ("sweep", "--dry-run", "--placement", "solo", "--shapes", "8192")


def stored(name):
    return json.loads((DATA / name).read_text())


@pytest.mark.parametrize("name", ["format-1.json", "traced.json"])
def test_results(name):
    assert holds(json.loads(store.dumps(store.load(DATA / name))), stored(name))
    assert invoke("compare", DATA / name, DATA / name).status == 0


@pytest.mark.slow
def test_a_row_runs_again_with_its_options(tmp_path):
    done = agg("repro", DATA / "traced.json", "--shape", "16", "--out", "again.json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    [row], [again] = stored("traced.json")["rows"], json.loads((tmp_path / "again.json").read_text())["rows"]
    assert again["status"] == "ok"
    assert holds(again, {key: row[key] for key in ("id", "options", "launched")})


def test_a_search():
    path = DATA / "tuning-format-1.json"
    assert holds(json.loads(store.dumps(store.as_tuning(store.read_document(path), path))), stored(path.name))


def test_a_trace():
    name = stored("traced.json")["rows"][0]["trace"]["file"]
    events = [event for event in stored(name)["traceEvents"] if event["ph"] == "X"]
    spans = load_trace(DATA / name)
    assert [(span.cta, span.activity, span.start_us) for span in spans] == [
        (event["tid"], event["name"], event["ts"]) for event in events
    ]
    assert [span.end_us - span.start_us for span in spans] == pytest.approx([event["dur"] for event in events])


@pytest.mark.slow
def test_the_results_the_trace_and_the_search_are_plotted(tmp_path):
    for name in ("traced.json", "tuning-format-1.json"):
        assert invoke("plot", DATA / name, "--out", tmp_path).status == 0
    assert list(tmp_path.glob("traced-timeline-*.svg")) and list(tmp_path.glob("tuning-format-1-field-*.svg"))


def test_a_listing_of_devices():
    [gpu] = read_devices(DATA / "devices.json")
    assert (gpu.name, gpu.arch, gpu.sm_count, gpu.shared_bytes) == ("nominal H100", 90, 132, 232_448)


def test_mkernels_json():
    rows = store.load_any(DATA / "mkernel.json").rows
    assert [(row.m, row.n, row.world, row.placement) for row in rows] == [(16, 8, 2, "cpu"), (32, 16, 2, "cpu")]
    assert [row.median_ms("fused") for row in rows] == stored("mkernel.json")["fused_ms"]
    assert len(list(csv.DictReader(invoke("export", DATA / "mkernel.json").out.splitlines()))) == 2


@pytest.mark.parametrize("same_kernels", [True, False])
def test_a_cached_winner_serves_its_own_kernels_and_is_never_called_damaged(tmp_path, monkeypatch, same_kernels):
    [path] = shutil.copytree(DATA / "tuned", tmp_path / "agg" / "tuned").iterdir()
    entry = json.loads(before := path.read_text())
    if same_kernels:
        monkeypatch.setattr(tuning_cache, "kernel_version", lambda: entry["key"]["kernel_version"])
    outcome = invoke(*SWEEP, XDG_CACHE_HOME=str(tmp_path))
    assert (outcome.status, "cache" in outcome.err, path.read_text()) == (0, False, before), outcome.err
    [row] = json.loads(outcome.out)["rows"]
    assert holds(row["options"], entry["options"]) == same_kernels
    assert (row["option_sources"]["num_comm_sms"] == "tuned") == same_kernels
