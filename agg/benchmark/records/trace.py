"""A trace of one call: what each CTA did when, as a Chrome trace that Perfetto opens."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from agg.errors import BadInput
from agg.files import read_text

# Only a communication CTA does these.
PULLING = ("copy", "link", "put")


class Span(NamedTuple):
    cta: int
    activity: str
    start_us: float
    end_us: float


def comm_ctas(spans: Sequence[Span]) -> set[int]:
    """Those that pulled or put anything."""
    return {span.cta for span in spans if span.activity in PULLING}


def dump_trace(spans: Sequence[Span], title: str) -> bytes:
    """One thread per CTA, with the communication CTAs first."""
    pullers = comm_ctas(spans)
    events: list[dict[str, object]] = [{"ph": "M", "pid": 0, "name": "process_name", "args": {"name": title}}]
    for cta in sorted({span.cta for span in spans}):
        thread = {"ph": "M", "pid": 0, "tid": cta}
        role = "communication" if cta in pullers else "compute"
        events.append(thread | {"name": "thread_name", "args": {"name": f"{role} CTA"}})
        events.append(thread | {"name": "thread_sort_index", "args": {"sort_index": int(cta not in pullers)}})
    events += [
        {"ph": "X", "pid": 0, "tid": cta, "name": activity, "ts": start_us, "dur": round(end_us - start_us, 3)}
        for cta, activity, start_us, end_us in spans
    ]
    lines = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
    return f'{{"displayTimeUnit":"ns","traceEvents":[\n{lines}\n]}}\n'.encode()


def load_trace(path: Path) -> list[Span]:
    text = read_text(path, "trace")
    try:
        spans = [
            Span(int(event["tid"]), str(event["name"]), float(event["ts"]), float(event["ts"] + event["dur"]))
            for event in json.loads(text)["traceEvents"]
            if event["ph"] == "X"
        ]
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        spans = []
    if not spans or not all(0 <= span.start_us <= span.end_us < 1e12 for span in spans):
        raise BadInput(f"{path} is not a trace that agg wrote. Remove it, or run its sweep again with --trace.")
    return spans
