"""Rewrite the parts of the docs that are generated from the code and from results/."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from agg.benchmark.plan.models.lookup import PRESETS
from agg.benchmark.plan.variants import DECLARED
from agg.benchmark.records import store
from agg.benchmark.records.results import Row
from agg.benchmark.records.schema import results_schema
from agg.benchmark.records.tuning import Tuning
from agg.benchmark.report.changes import DEFAULT_THRESHOLD, Rule
from agg.benchmark.report.grid import Grid
from agg.benchmark.report.labels import format_ms
from agg.benchmark.report.matching import by_setup_and_shape, chose_its_split, match_rows
from agg.benchmark.report.plots.curves import comm_sms, split_sweeps
from agg.benchmark.report.searches import COLUMNS, outcomes_by_setup

ROOT = Path(__file__).resolve().parents[1]
_BLOCK = re.compile(r"(<!-- ([\w-]+): written by scripts/write_docs.py -->\n).*?(?=<!-- end -->)", re.DOTALL)


def result_path(name: str) -> Path:
    return ROOT / "results" / name


def _rows(*names: str) -> list[Row]:
    return [row for name in names for row in store.load(result_path(f"{name}.json")).rows]


def _markdown(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return Grid([(heading,) for heading in headings], rows).markdown()


def _written(value: object) -> str:
    if isinstance(value, slice):
        return ":".join("" if end is None else str(end) for end in (value.start, value.stop))
    return str(value).lower()


def _variants() -> str:
    lines = ["| variant | base | what it gathers | it sets |", "| --- | --- | --- | --- |"]
    for name, stated in DECLARED.items():
        settings = [
            f"`{key} = {_written(value)}`" for key, value in stated.items() if key not in ("base", "summary")
        ]
        lines.append(f"| `{name}` | {stated.get('base', '')} | {stated['summary']} | {', '.join(settings)} |")
    return "\n".join(lines) + "\n"


_CELLS: dict[str, Callable[[Row], str]] = {
    "M x N x K": lambda row: str(row.shape),
    "nodes": lambda row: str(row.nodes),
    "inter SMs": lambda row: str((row.launched or {})["inter_ctas"]),
    "crossed bytes": lambda row: f"{row.crossed_bytes:,}",
    "least bytes": lambda row: f"{(row.nodes - 1) * row.gathered_bytes:,}",
    "layer": lambda row: str(row.label).split()[-1],
    "world": lambda row: str(row.world),
    "comm SMs": lambda row: f"{'auto ' if chose_its_split(row) else ''}{comm_sms(row)}",
    "limit ratio": lambda row: f"{row.limit_ratio:.3f}",
    "speedup": lambda row: f"{row.speedup:.2f}",
    "fast_accum": lambda row: _written(row.options["fast_accum"]),
    "rel_error": lambda row: f"{row.rel_error:.4f}",
    "bound": lambda row: row.trace.bound if row.trace else "-",
}


def _table(rows: Sequence[Row], headings: str) -> str:
    """A heading that ends in ms is an implementation's median."""
    names = headings.split(",")
    cells = [
        [_CELLS[name](row) if name in _CELLS else format_ms(row.median_ms(name[:-3])) for name in names]
        for row in rows
    ]
    return _markdown(names, cells)


def _against_best_fixed(rows: Sequence[Row], ratio: Callable[[Row], float]) -> list[str]:
    [auto] = [row for row in rows if chose_its_split(row) and row.options["rejoin"]]
    best = min((row for row in rows if not chose_its_split(row)), key=ratio)
    splits = [text for row in (auto, best) for text in (str(comm_sms(row)), f"{ratio(row):.3f}")]
    return [str(auto.shape), *splits, f"{ratio(auto) / ratio(best) - 1:+.1%}"]


def _auto_against_fixed() -> str:
    cells = []
    for rows in split_sweeps(_rows("split")):
        cells.append(_against_best_fixed(rows, lambda row: row.limit_ratio or 0))
    return _markdown(["M x N x K", "auto", "limit ratio", "best fixed", "limit ratio", "difference"], cells)


def _gather() -> str:
    rows = [row for row in _rows("gather") if row.gathered_bytes == 2**28 and row.variant == "default"]
    rates = [f"{row.gb_per_s_at(row.median_ms('copy') or 0):.0f}" for row in rows]
    return _markdown(["SMs", *(str(comm_sms(row)) for row in rows)], [["GB/s", *rates]])


def _alone() -> str:
    [alone] = _rows("solo-nvlink4-32768-alone")
    [swept] = [row for row in _rows("solo-nvlink4") if row.id == alone.id]
    cells = [
        [where, str(comm_sms(row)), format_ms(row.median_ms("fused")), format_ms(row.median_ms("gemm"))]
        for where, row in (("last in the sweep", swept), ("alone", alone))
    ]
    return _markdown([str(alone.shape), "comm SMs", "fused ms", "gemm ms"], cells)


def _host_call() -> str:
    times_us = json.loads(result_path("host-call.json").read_text())["host_us_per_call"]
    return _markdown(["call", "host µs"], [[name, str(us)] for name, us in times_us.items()])


def _mlp_block() -> str:
    cells = []
    for world in (2, 4):
        timings = json.loads(result_path(f"mlp-block-{world}.json").read_text())["timings"]
        fused_ms, rival_ms = (timings[name]["median_ms"] for name in ("fused", "async-tp"))
        cells.append([str(world), format_ms(fused_ms), format_ms(rival_ms), f"{fused_ms / rival_ms:.3f}"])
    return _markdown(["world", "fused ms", "async-tp ms", "fused / async-tp"], cells)


def _shared_split() -> str:
    cells = []
    for world in (2, 4, 8):
        for rows in split_sweeps(_rows(f"shared-split-{world}")):
            ratios = {row.id: (row.median_ms("fused") or 0) / (row.median_ms("async-tp") or 1) for row in rows}
            cells.append([str(world), *_against_best_fixed(rows, lambda row, ratios=ratios: ratios[row.id])])
    return _markdown(["world", "M x N x K", "auto", "/ async-tp", "best fixed", "/ async-tp", "difference"], cells)


def _repeated() -> str:
    cells = []
    for name, what in (("again", "the same sweep again"), ("poor-split", "8192 tokens on 4 SMs")):
        pairs = match_rows(_rows("llama3-70b"), _rows(f"llama3-70b-{name}"), by_setup_and_shape).pairs
        rule = Rule(DEFAULT_THRESHOLD, use_samples=True)
        changes = [rule.judge(*((row.timings or {})["fused"] for row in pair)) for pair in pairs]
        verdicts = Counter(change.verdict for change in changes)
        ratios = [change.ratio - 1 for change in changes]
        tally = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        cells.append([what, tally, f"{min(ratios):+.1%} to {max(ratios):+.1%}"])
    return _markdown(["second run", "verdicts", "change in fused"], cells)


def _tuning() -> str:
    path = result_path("tuned.json")
    [outcomes] = outcomes_by_setup(store.as_tuning(store.read_document(path), path)).values()
    return Grid.of(COLUMNS, outcomes).without_empty_columns().markdown()


def _stress() -> str:
    runs = map(json.loads, result_path("stress.jsonl").read_text().splitlines())
    counts = ("world", "nodes", "calls", "wrong_elements")
    cells = [[run["without"] or "none", *(f"{run[count]:,}" for count in counts)] for run in runs]
    return _markdown(["wait removed", "world", "nodes", "calls", "wrong elements"], cells)


def _fields(schema: dict[str, Any], first: str) -> str:
    pages = []
    for name, record in {
        schema["title"]: schema,
        **dict(sorted(schema["$defs"].items(), key=lambda item: item[0] != first)),
    }.items():
        lines = [f"### {name}", "", record["description"], "", "| field | meaning |", "| --- | --- |"]
        for field, facts in record["properties"].items():
            mark = " *" if field in record.get("required", ()) else ""
            lines.append(f"| `{field}`{mark} | {facts['description']} |")
        pages.append("\n".join(lines) + "\n")
    return "\n".join(pages)


def _presets() -> str:
    cells = [
        [name, str(model.hidden), *(str(layer.width // 8) for layer in model.column_parallel())]
        for name, model in PRESETS.items()
    ]
    return _markdown(["preset", "K", "qkv's N at world 8", "mlp's N at world 8"], cells)


_BASELINES = "fused ms,gemm ms,gather ms,serial ms,pipelined ms"
_BLOCKS: dict[str, Callable[[], str]] = {
    "variants": _variants,
    "fields": lambda: _fields(results_schema(), "Row"),
    "tuning-fields": lambda: _fields(Tuning.model_json_schema(), "Search"),
    "tuning": _tuning,
    "stress": _stress,
    "solo-nodes": lambda: _table(
        _rows("solo-nodes-2", "solo-nodes-4", "solo-nodes-8"),
        "M x N x K,world,nodes,comm SMs,inter SMs,fused ms,gemm ms,serial ms,limit ratio",
    ),
    "shared-nodes": lambda: _table(
        _rows("shared-nodes-4", "shared-nodes-8"), "M x N x K,world,fused ms,serial ms,crossed bytes,least bytes"
    ),
    "repeated": _repeated,
    "shared-split": _shared_split,
    "llama": lambda: _table(
        _rows("llama3-70b"), "M x N x K,layer,fused ms,gemm ms,serial ms,pipelined ms,limit ratio,speedup"
    ),
    "presets": _presets,
    "headline": lambda: _table(
        _rows("solo-nvlink4"), "M x N x K,fused ms,gemm ms,serial ms,pipelined ms,limit ratio,speedup"
    ),
    "solo-nvlink4": lambda: _table(_rows("solo-nvlink4"), f"M x N x K,comm SMs,{_BASELINES},limit ratio,bound"),
    "solo-host": lambda: _table(_rows("solo-host"), f"comm SMs,{_BASELINES},copy ms,limit ratio,speedup"),
    "shared": lambda: _table(
        _rows("shared-2", "shared-4", "shared-8"), f"M x N x K,world,comm SMs,{_BASELINES},async-tp ms"
    ),
    "gemm-rs": lambda: _table(
        _rows("gemm-rs"),
        "M x N x K,comm SMs,fused ms,gemm ms,reduce-scatter ms,serial ms,pipelined ms,limit ratio,rel_error",
    ),
    "fp8": lambda: _table(_rows("fp8"), f"M x N x K,fast_accum,{_BASELINES},limit ratio,rel_error"),
    "mlp-block": _mlp_block,
    "split": _auto_against_fixed,
    "gather": _gather,
    "alone": _alone,
    "host-call": _host_call,
}


def current_files() -> dict[Path, str]:
    """What each generated file, and each page with a generated part, should hold."""
    pages = {path: path.read_text() for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
    if lost := set(_BLOCKS) - {found[2] for text in pages.values() for found in _BLOCK.finditer(text)}:
        raise SystemExit(f"The docs have lost the comments around {', '.join(sorted(lost))}. Restore them.")
    files = {path: _BLOCK.sub(lambda found: found[1] + _BLOCKS[found[2]](), text) for path, text in pages.items()}
    return files | {ROOT / "docs" / "results.schema.json": json.dumps(results_schema(), indent=1) + "\n"}


if __name__ == "__main__":
    for path, text in current_files().items():
        path.write_text(text)
