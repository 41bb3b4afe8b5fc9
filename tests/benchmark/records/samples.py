"""Rows with invented times, chosen so that what follows from them can be worked by hand."""

from agg.benchmark.records.results import Results, Row, Timing
from tests.commands import ROOT

FORMAT_1 = ROOT / "tests" / "data" / "format-1.json"


def make_row(times_ms=None, **changes):
    """7 of 8 shards of 1000 × 1000 two-byte elements arrive: 14 MB, which takes 2 ms at 7 GB/s."""
    times_ms = {"fused": 2.5, "gemm": 1.0, "gather": 2.2, "serial": 3.25} if times_ms is None else times_ms
    timings = {impl: Timing(median_ms=ms, samples_ms=[ms / 2, ms, ms * 2]) for impl, ms in times_ms.items()}
    fields = {
        **{"id": "first", "op": "ag-gemm", "m": 8000, "n": 1000, "k": 1000, "dtype": "bf16", "world": 8},
        **{"placement": "solo", "link": "7GB/s", "link_bytes_per_s": 7e9},
        **{"options": {"num_comm_sms": 8}, "option_sources": {"num_comm_sms": "per-shape"}},
        **{"status": "ok", "launched": {"comm_ctas": 8}, "rel_error": 0.0017, "timings": timings},
    }
    return Row(**fields | changes)


def sampled_row(median_ms, spread=0.001, impl="fused", **changes):
    """101 samples, evenly within `spread` of the median. Its interval then reaches 0.2 of the way out."""
    samples_ms = [median_ms * (1 + spread * step / 50) for step in range(-50, 51)]
    timings = changes.pop("timings", {}) | {impl: Timing(median_ms=median_ms, samples_ms=samples_ms)}
    return make_row(timings=timings, **changes)


def make_results(*rows, **environment):
    return Results(environment={"device": "Some GPU"} | environment, rows=list(rows or [make_row()]))
