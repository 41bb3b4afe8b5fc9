"""A run as CSV: a line per row, with a column for each of its figures but the samples."""

import csv
import io
import json
from collections.abc import Mapping

from agg.benchmark.records.intervals import median_interval
from agg.benchmark.records.results import Results, Row
from agg.benchmark.report.console import printable
from agg.benchmark.report.labels import timed_impls

_FIRST = (
    "id", "label", "op", "variant", "m", "n", "k", "dtype", "world", "placement", "link", "link_bytes_per_s",
    "status", "error", "rel_error", "link_ms", "limit_ratio", "speedup", "exposed_comm_ms", "overlap_efficiency",
    "share_of_peak", "nodes", "inter_bytes_per_s", "crossed_bytes",
)  # fmt: skip
_ROLE = ("model", "layer", "blocks", "guess", "tokens", "padded_tokens", "phase", "same_as")
_EXPERTS = (
    "experts", "top_k", "gated", "routing", "routing_seed", "routing_digest", "imbalance", "expert_imbalance",
    "expert_rows", "link_bytes",
)  # fmt: skip
_RATES = ("tflops", "algbw_gb_per_s", "busbw_gb_per_s")
_OF_TIMING = ("slowest_rank", "sm_clock_mhz", "energy_mj")


def to_csv(runs: Mapping[str, Results]) -> str:
    """`runs` are by their files' names, which get a column if there are several."""
    lines = [
        _line(row, run.environment.get("device")) | ({"file": name} if len(runs) > 1 else {})
        for name, run in runs.items()
        for row in run.rows
    ]
    first = ("file", *_FIRST) if len(runs) > 1 else _FIRST
    names = dict.fromkeys([*first, *(name for line in lines for name, value in line.items() if value is not None)])
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(line.get(name)) for name in names] for line in lines)
    return text.getvalue()


def _line(row: Row, device: object) -> dict[str, object]:
    line: dict[str, object] = {name: getattr(row, name) for name in _FIRST}
    line |= {"device": device, "flags": "; ".join(row.flags or []), "bound": row.trace and row.trace.bound}
    line |= {"warmup": row.method.warmup, "iters": row.method.iters, "cache": row.method.cache}
    line |= {"link_latency_us": row.link_latency_us, "epilogue": row.epilogue}
    line |= {name: getattr(row, name) for name in _EXPERTS}
    rates = {name: getattr(row, name) or {} for name in _RATES}
    for impl in timed_impls([row]):
        if timing := row.timing(impl):
            low_ms, high_ms = median_interval(timing.samples_ms) if timing.samples_ms else (None, None)
            figures = {"median_ms": timing.median_ms, "low_ms": low_ms, "high_ms": high_ms}
            figures |= {name: by_impl.get(impl) for name, by_impl in rates.items()}
            figures |= {name: getattr(timing, name) for name in _OF_TIMING}
            line |= {f"{impl}_{name}": value for name, value in figures.items()}
    line |= {name: getattr(row, name) for name in _ROLE} | {"faults": " ".join((row.faults or {}).values()) or None}
    # A file's own names never displace the columns above.
    for more in (
        row.options,
        row.launched or {},
        {f"{name}_source": at for name, at in row.option_sources.items()},
    ):
        line |= {name: value for name, value in more.items() if name not in line}
    return line


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if value is None or type(value) in (int, float):
        return value
    text = printable(value if isinstance(value, str) else json.dumps(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
