"""A traced sweep and the gather alone, on two real ranks."""

import pytest

from agg.benchmark.records.trace import load_trace
from tests.benchmark.sweep.outcome import rows_in
from tests.commands import FEW_SMS, agg

pytestmark = pytest.mark.slow
CPU = ("sweep", "--placement", "cpu", "--iters", "1", "--out", "run.json")


def test_a_traced_sweep_writes_a_trace_and_a_timeline_and_says_what_bounds_the_row(tmp_path):
    done = agg(*CPU, "--shapes", "32", "--num-comm-sms", "2", "--trace", cwd=tmp_path, **FEW_SMS)
    assert done.returncode == 0, done.stderr
    [row] = rows_in(tmp_path / "run.json")
    path = tmp_path / row["trace"]["file"]
    assert {"stage", "copy", "compute"} <= {span.activity for span in load_trace(path)}
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert row["trace"]["bound"] in done.stdout
    assert "pipelined" in row["timings"]
    assert f"async-tp did not run: {row['skipped']['async-tp']}" in done.stdout
    assert agg("plot", "run.json", cwd=tmp_path).returncode == 0
    timeline = (tmp_path / "plots" / "run-timeline-1-32x16x32.svg").read_text()
    assert "communication" in timeline and "idle" in timeline


def test_the_gather_alone_is_swept_and_reproduced(tmp_path):
    gather = ("--op", "gather", "--variant", "ragged_last_tile,repeated_rows,last_columns", "--sizes", "48KiB")
    done = agg(*CPU, *gather, "--num-comm-sms", "3", "--check-calls", "3", cwd=tmp_path, **FEW_SMS)
    assert done.returncode == 0, done.stderr
    rows = rows_in(tmp_path / "run.json")
    assert [(row["status"], row["launched"]["comm_ctas"]) for row in rows] == [("ok", 3)] * 3
    again = agg("repro", "run.json", "--row", rows[2]["id"], "--out", "again.json", cwd=tmp_path, **FEW_SMS)
    assert again.returncode == 0, again.stderr
    [row] = rows_in(tmp_path / "again.json")
    assert (row["variant"], row["n"], row["options"]) == ("last_columns", 67, rows[2]["options"])
