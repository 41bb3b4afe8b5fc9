"""Reading traces that were made by hand: one communication CTA and three that compute, for 100 µs."""

import json

import pytest

from agg.benchmark.records.trace import Span, dump_trace, load_trace
from agg.benchmark.report.bound import bound_of, find_bound, time_shares
from agg.errors import BadInput
from tests.benchmark.records.samples import make_row


def trace(comm, *compute):
    """Each CTA's activities, with the time at which each ends."""
    return [
        Span(cta, activity, start, end)
        for cta, steps in enumerate([comm, *compute * (3 // len(compute))])
        for (activity, end), start in zip(steps.items(), [0, *steps.values()], strict=False)
    ]


BUSY = {"compute": 100}
STARVED = trace({"copy": 95, "compute": 100}, {"wait": 50, "compute": 100})


@pytest.mark.parametrize(
    ("spans", "link_ms", "bound"),
    [
        (STARVED, 0.09, "link"),
        (STARVED, 0.04, "too few comm SMs"),
        (STARVED, None, "too few comm SMs"),
        (trace({"copy": 30, "compute": 100}, BUSY), 0.03, "compute"),
        (trace({"copy": 30, "compute": 70}, BUSY, {"compute": 70}, {"compute": 70}), 0.03, "last wave"),
        (trace({"copy": 30}, BUSY), 0.03, "too many comm SMs"),
        (trace({"copy": 10, "link": 60, "compute": 100}, BUSY), 0.06, "too many comm SMs"),
        (trace(BUSY, BUSY), 0.0, "compute"),
        ([*trace({"copy": 30, "compute": 100}, BUSY), Span(4, "compute", 70, 100)], None, "SMs started late"),
    ],
)
def test_what_bounds_a_call(spans, link_ms, bound):
    assert find_bound(spans, link_ms) == bound


def test_shares_of_the_sms_time():
    spans = trace({"copy": 40}, {"wait": 20, "compute": 100})
    assert time_shares(spans) == {"copy": 0.1, "wait": 0.15, "compute": 0.6, "idle": 0.15}


def test_a_trace_is_chrome_json_with_a_named_thread_per_cta_and_reads_back(tmp_path):
    path = tmp_path / "trace.json"
    path.write_bytes(dump_trace(STARVED, 'a "title"'))
    events = json.loads(path.read_text())["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "thread_name"]
    assert names == ["communication CTA"] + ["compute CTA"] * 3
    assert {"ph": "X", "pid": 0, "tid": 0, "name": "compute", "ts": 95, "dur": 5} in events
    assert load_trace(path) == STARVED


@pytest.mark.parametrize("text", ["", "[]", '{"traceEvents": []}', '{"traceEvents": [{"ph": "X"}]}'])
def test_another_file_is_not_taken_for_a_trace(tmp_path, text):
    (tmp_path / "trace.json").write_text(text)
    with pytest.raises(BadInput, match="is not a trace that agg wrote"):
        load_trace(tmp_path / "trace.json")


@pytest.mark.parametrize(
    ("op", "steps", "bound"),
    [
        ("ag-gemm", {"wait": 30, "compute": 100}, "link"),
        ("ag-gemm", {"wait": 2, "compute": 60, "sum": 70}, "last wave"),
        ("ag-gemm", {"wait": 2, "compute": 100}, "compute"),
        ("gemm-rs", {"compute": 100, "wait": 120, "sum": 125}, "link"),
        ("gemm-rs", {"compute": 60, "wait": 100, "sum": 102}, "last wave"),
        ("gemm-rs", {"compute": 99, "sum": 102}, "compute"),
    ],
)
def test_without_communication_sms_none_are_blamed(op, steps, bound):
    row = make_row(op=op, options={"mechanism": "warps"}, link_bytes_per_s=7e12)  # 2 µs on the link
    assert bound_of(row, trace(BUSY, steps)) == bound
