"""The tables at the end of a sweep, and the sentences below them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from agg.benchmark.plan.links import LOGGED_LINK
from agg.benchmark.plan.nccl_log import NcclLog
from agg.benchmark.records.flags import throttle_reasons
from agg.benchmark.records.results import COLLECTIVES, Results, Row, Timing
from agg.benchmark.report.folding import fold
from agg.benchmark.report.grid import ABSENT, Grid, Notes, Part, print_parts
from agg.benchmark.report.labels import (
    by_setup,
    count_rows,
    format_error,
    format_ms,
    format_ratio,
    format_size,
    label_of,
    shorten,
    swept_options,
    timed_impls,
)
from agg.benchmark.report.matching import chose_its_split
from agg.benchmark.report.nccl_estimate import ESTIMATE_HEADING, describe_estimates, estimate_nccl
from agg.benchmark.report.ranking import FUSED, UNFUSED, beats, rank
from agg.config.backends import COPY_ENGINE, SMS
from agg.config.shape import Shape
from agg.ops.registry import OPERATORS

Columns = dict[tuple[str, ...], Callable[[Row], str]]

_TERMINAL_COLUMNS = 120
_LAYER = ("layer",)


def print_results(results: Results) -> None:
    print_parts(summarise(results, width=_TERMINAL_COLUMNS))


def summarise(results: Results, logs: Sequence[NcclLog] = (), width: int | None = None) -> list[Part]:
    """A pair of tables for each set-up, folded to any `width`, and then the notes that hold for any of them."""
    parts: list[Part] = []
    for setup, rows in by_setup(results).items():
        names = _naming_columns(setup.op, rows)
        times = Grid.of(names | _time_columns(setup.op, rows, logs), rows)
        # A weight's gradient has no kernel of agg's, and so none of its columns.
        grids, advice = [times if setup.op in OPERATORS else times.without_empty_columns()], []
        # The interpreter's rates mean nothing.
        if setup.placement != "cpu":
            if (impls := timed_impls(rows)) and (passed := [row for row in rows if row.status == "ok"]):
                grids.append(Grid.of(names | _derived_columns(impls[0], rows), passed).without_empty_columns())
            advice = where_fusing_pays(rows) + where_fused_is_beaten(rows)
        if width:
            grids = [part for grid in grids for part in fold(grid, names, _LAYER, width)]
        parts += [Notes(setup.lines), *grids, Notes(advice), Notes(_failures(rows))]
    return [*parts, Notes(cautions(results.rows) + describe_estimates(results.rows, logs))]


def _naming_columns(op: str, rows: Sequence[Row]) -> Columns:
    columns: Columns = {("M x N x K",): lambda row: str(row.shape)}
    if op == "gather":
        columns = {
            ("variant",): lambda row: row.variant or ABSENT,
            ("size",): lambda row: format_size(row.gathered_bytes),
        }
    if any(map(label_of, rows)):
        columns[_LAYER] = lambda row: label_of(row) or ABSENT
    if any(row.tokens not in (None, row.m) for row in rows):
        columns["tokens",] = lambda row: str(row.tokens or ABSENT)
    if any(row.experts for row in rows):
        columns["experts",] = lambda row: f"{row.top_k} of {row.experts}"
        columns["imbalance",] = lambda row: format_ratio(row.imbalance)
    if all(row.mechanism == SMS for row in rows):
        columns["comm", "SMs"] = _comm_sms
    else:
        columns["mechanism",] = lambda row: f"{SMS} {_comm_sms(row)}" if row.mechanism == SMS else row.mechanism
    if rows[0].nodes > 1:
        columns["of them", "inter"] = lambda row: str((row.launched or {}).get("inter_ctas", ABSENT))
    mixed = ["backend"] if len({str(row.options.get("backend")) for row in rows}) > 1 else []
    for name in (*swept_options(rows), *mixed):
        columns[name,] = lambda row, name=name: str(row.options.get(name, ABSENT)).lower()  # type: ignore[misc]
    return columns


def _time_columns(op: str, rows: Sequence[Row], logs: Sequence[NcclLog]) -> Columns:
    columns: Columns = {}
    if rows[0].link == LOGGED_LINK:
        columns["link", "GB/s"] = lambda row: format_ms(row.link_bytes_per_s and row.link_bytes_per_s / 1e9)
    for impl in timed_impls(rows):
        columns[shorten(impl), "ms"] = lambda row, impl=impl: format_ms(row.median_ms(impl))  # type: ignore[misc]
    if any(estimate_nccl(row, logs) for row in rows):
        columns[ESTIMATE_HEADING] = lambda row: format_ms((found := estimate_nccl(row, logs)) and found.ms, 3)
    if op == "gather":
        columns["copy", "GB/s"] = lambda row: format_ms((ms := row.median_ms("copy")) and row.gb_per_s_at(ms))
    else:
        if rows[0].has_link:
            columns["limit", "ratio"] = lambda row: format_ratio(row.limit_ratio)
        columns["speedup",] = lambda row: format_ratio(row.speedup)
        if any(ranking and len(ranking.timings) > 1 for ranking in map(rank, rows)):
            columns["best",] = lambda row: shorten(ranking.winner) if (ranking := rank(row)) else ABSENT
            columns["fused", "/ best"] = lambda row: format_ratio(_fused_over_best(row))
        columns["rel_error",] = lambda row: _shown(row.rel_error, ".1e")
    if any(row.trace for row in rows):
        columns["bound",] = lambda row: row.trace.bound if row.trace else ABSENT
    return columns | {("status",): lambda row: row.status}


def _fused_over_best(row: Row) -> float | None:
    fused_ms, ranking = row.median_ms(FUSED), rank(row)
    return fused_ms / ranking.timings[ranking.fastest].median_ms if fused_ms and ranking else None


def _derived_columns(lead: str, rows: Sequence[Row]) -> Columns:
    """`lead` is the first implementation that was timed: as a rule, agg's own kernel."""

    def of_lead(value: Callable[[Timing], float | None], form: str) -> Callable[[Row], str]:
        return lambda row: _shown(value(timing) if (timing := row.timing(lead)) else None, form)

    overlap: Columns = {
        ("exposed", "ms"): lambda row: format_ms(row.exposed_comm_ms),
        ("overlap", "efficiency"): lambda row: _shown(row.overlap_efficiency, ".0%"),
    }
    return {
        (lead, "error"): lambda row: format_error(timing.error if (timing := row.timing(lead)) else None),
        (lead, "TFLOP/s"): lambda row: _shown((row.tflops or {}).get(lead), ".0f"),
        ("share", "of peak"): lambda row: _shown(row.share_of_peak, ".0%"),
        **(overlap if rows[0].has_link else {}),
        **{(collective, "busbw GB/s"): partial(_busbw, collective) for collective in COLLECTIVES},
        (lead, "mJ"): of_lead(lambda timing: timing.energy_mj, ",.1f"),
        (lead, "MHz"): of_lead(lambda timing: timing.sm_clock_mhz, ".0f"),
        ("slowest", "rank"): of_lead(lambda timing: timing.slowest_rank if timing.rank_count > 1 else None, "d"),
        ("flags",): lambda row: ", ".join(row.flags or [ABSENT]),
    }


def _busbw(collective: str, row: Row) -> str:
    return format_ms((row.busbw_gb_per_s or {}).get(collective))


def _shown(value: float | None, form: str) -> str:
    return ABSENT if value is None else format(value, form)


def _comm_sms(row: Row) -> str:
    count = str((row.launched or {}).get("comm_ctas", ABSENT))
    return f"{row.option_sources['num_comm_sms']} {count}" if chose_its_split(row) else count


_FLAGS = {
    "noisy": "a median is uncertain by over 2%; a larger --iters narrows it",
    "unsteady": "the clock was still moving when the warm-up's time ran out; a larger --warmup waits longer",
    "clocks differ": "the implementations ran at clocks over 3% apart, so their ratios are partly the clock's",
}
_COPIES_FIRST = (
    "mechanism copy-engine: within one GPU the driver copies with SMs, so here its copies ran before the GEMM. "
    "Between GPUs they would run beside it."
)


def _failures(rows: Sequence[Row]) -> list[str]:
    failed = [f"{row.shape} failed: {row.error}" for row in rows if row.error]
    failed += [f"{row.shape}: {fault}" for row in rows for fault in (row.faults or {}).values()]
    return list(dict.fromkeys(failed))


def cautions(rows: Sequence[Row]) -> list[str]:
    timed, skips = timed_impls(rows), Counter(skip for row in rows for skip in (row.skipped or {}).items())
    notes = [f"The layers of {shorten(row.model)} are a guess. {row.guess}" for row in rows if row.guess]
    notes += [
        f"{impl} did not run{f' in {count_rows(count)}' if impl in timed else ''}: {why}."
        for (impl, why), count in skips.items()
    ]
    notes += [
        f"{impl} waits for the GPU inside its call, so its times include the host's work."
        for row in rows
        for impl, timing in (row.timings or {}).items()
        if timing.includes_host
    ]
    on_gpus = [row for row in rows if row.placement != "cpu"]
    if any(row.mechanism == COPY_ENGINE and row.placement != "gpus" and row.link != "host" for row in on_gpus):
        notes.append(_COPIES_FIRST)
    notes += [f"{flag}: {_FLAGS[flag]}." for row in on_gpus for flag in row.flags or [] if flag in _FLAGS]
    if reasons := sorted({reason for row in on_gpus for reason in throttle_reasons(row)}):
        notes.append(f"throttled: the GPU lowered its clock for {', '.join(reasons)}.")
    return list(dict.fromkeys(notes))


def where_fusing_pays(rows: Sequence[Row]) -> list[str]:
    """A sentence for each of a model's layers, and one for all other shapes."""
    by_label: dict[str | None, dict[Shape, bool]] = {}
    for row in rows:
        fused, serial = row.timing(FUSED), row.timing(UNFUSED)
        # One sample says nothing about the noise.
        if row.has_link and fused and serial and math.inf not in (fused.error, serial.error):
            shapes = by_label.setdefault(label_of(row), {})
            shapes[row.shape] = shapes.get(row.shape, False) or beats(fused, serial)
    return [f"Fusing {_verdict(pays)}{f' for {label}' if label else ''}." for label, pays in by_label.items()]


def where_fused_is_beaten(rows: Sequence[Row]) -> list[str]:
    """By another way to overlap, in every row of a shape."""
    beaten: dict[Shape, set[str]] = {}
    for row in rows:
        if row.has_link and (ranking := rank(row)) and FUSED in ranking.timings:
            rivals = set() if {FUSED, UNFUSED} & set(ranking.leaders) else {ranking.choice}
            beaten[row.shape] = beaten.get(row.shape, rivals) & rivals
    return [
        f"{shorten(impl)} beats fused at {_listed(shape for shape, rivals in beaten.items() if impl in rivals)}."
        for impl in sorted(set().union(*beaten.values()))
    ]


def _verdict(pays: dict[Shape, bool]) -> str:
    """It pays where some row's `fused` beats its `serial` by more than the noise."""
    by_work = sorted(pays, key=lambda shape: shape.flops)
    paying, others = ([shape for shape in by_work if pays[shape] == wanted] for wanted in (True, False))
    if not paying:
        return "does not pay at any of these shapes"
    if not others:
        return f"pays at every shape, from {paying[0]} up" if len(paying) > 1 else f"pays at {paying[0]}"
    if others[-1].flops < paying[0].flops:
        return f"starts to pay at {paying[0]}"
    return f"pays at {_listed(paying)}, and not at {_listed(others)}"


def _listed(shapes: Iterable[Shape]) -> str:
    return ", ".join(map(str, shapes))
