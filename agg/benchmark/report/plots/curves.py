"""Plots against the number of communication SMs: the fused kernel's time, and the gather's bandwidth."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from agg.benchmark.records.results import Row
from agg.benchmark.report.console import printable
from agg.benchmark.report.labels import Setup, format_size, option_lines, swept_options
from agg.benchmark.report.matching import chose_its_split
from agg.benchmark.report.plots.figures import tidy, use_log_counts, use_log_scale, write_legend, write_title
from agg.benchmark.report.plots.marks import MECHANISM_STYLES, SPREAD_NOTE, reference_label, reference_ms, spread
from agg.config.backends import SMS

_PANELS_ACROSS = 4
_MOST_PANELS = 24
# The default comes last, and so lies on top.
_REJOIN_STYLES = {False: ("#0072B2", "not rejoining"), True: ("#D55E00", "rejoining")}


def comm_sms(row: Row) -> int:
    return max(1, (row.launched or {}).get("comm_ctas", 1))


def split_sweeps(rows: Sequence[Row]) -> list[list[Row]]:
    """The groups of rows in which the SM count was swept."""
    groups = alike_but_for_the_split(rows)
    return [group for group in groups if len(set(map(comm_sms, _with_a_split(group)))) > 1][:_MOST_PANELS]


def _with_a_split(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.mechanism == SMS]


def alike_but_for_the_split(rows: Sequence[Row]) -> list[list[Row]]:
    """The timed rows, in groups that differ only in the mechanism, the SM count and rejoining."""
    alike: dict[object, list[Row]] = {}
    others = other_swept_options(rows)
    for row in rows:
        if row.median_ms("fused"):
            alike.setdefault((row.shape, *option_lines(row, others)), []).append(row)
    return list(alike.values())


def other_swept_options(rows: Sequence[Row]) -> list[str]:
    return [name for name in swept_options(rows) if name not in ("rejoin", "num_intra_comm_sms")]


def draw_split(setup: Setup, sweeps: Sequence[Sequence[Row]]) -> Figure:
    down = -(-len(sweeps) // _PANELS_ACROSS)
    across = -(-len(sweeps) // down)
    figure = Figure(figsize=(max(8.0, 3.4 * across), 1.8 + 3.0 * down), layout="constrained")
    others = other_swept_options([row for rows in sweeps for row in rows])
    for index, rows in enumerate(sweeps):
        _draw_split_panel(figure.add_subplot(down, across, index + 1), rows, others)
    figure.supylabel("fused time per call (ms), lower is better", fontsize=10)
    _finish(figure, setup.lines)
    return figure


def _draw_split_panel(axes: Axes, rows: Sequence[Row], others: Sequence[str]) -> None:
    for mechanism, (label, colour, _) in MECHANISM_STYLES.items():
        times_ms = [row.median_ms("fused") or 0 for row in rows if row.mechanism == mechanism != SMS]
        if times_ms:
            axes.axhline(min(times_ms), color=colour, label=label)
    rows = _with_a_split(rows)
    for rejoin, (colour, label) in _REJOIN_STYLES.items():
        alike = [row for row in rows if row.options.get("rejoin", True) == rejoin]
        _draw_curve(axes, [row for row in alike if not chose_its_split(row)], "fused", _as_is, label, colour)
        for row in filter(chose_its_split, alike):
            star = {"marker": "*", "markersize": 14, "markeredgecolor": "black", "zorder": 3, "linestyle": "none"}
            axes.plot([comm_sms(row)], [row.median_ms("fused") or 0], color=colour, label=f"auto, {label}", **star)  # type: ignore[arg-type]
        # Each row's own, since the clock differs between rows.
        if limits := [(comm_sms(row), ms) for row in alike if (ms := reference_ms(row))]:
            named = f"{label}, {reference_label(rows[0])}"
            axes.plot(*np.array(limits).T, "_", color=colour, markersize=20, label=named)
    axes.set_title("\n".join([str(rows[0].shape), *option_lines(rows[0], others)]), fontsize=10)
    _label_axes(axes, [row for row in rows if not chose_its_split(row)] or rows)
    low, high = axes.get_ylim()
    if high > 3 * low:
        use_log_scale(axes)


def bandwidth_curves(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """One per variant and size."""
    curves: dict[str, list[Row]] = {}
    for row in rows:
        curves.setdefault(f"{printable(row.variant)}, {format_size(row.gathered_bytes)}", []).append(row)
    return curves


def draw_bandwidth(setup: Setup, rows: Sequence[Row]) -> Figure:
    return draw_bandwidth_curves(setup.lines, bandwidth_curves(rows))


def draw_bandwidth_curves(title: Sequence[str], curves: Mapping[str, Sequence[Row]]) -> Figure:
    """agg's copy, and in the same colour its baseline."""
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    axes = figure.subplots()
    rows = [row for curve in curves.values() for row in curve]
    for index, (label, curve) in enumerate(curves.items()):
        _draw_curve(axes, curve, "copy", Row.gb_per_s_at, label, f"C{index}")
        if baselines := [row.gb_per_s_at(ms) for row in curve if (ms := row.median_ms("gather"))]:
            axes.axhline(float(np.median(baselines)), color=f"C{index}", linestyle="dashed", linewidth=1)
    if any(row.median_ms("gather") for row in rows):
        axes.plot([], [], "k--", linewidth=1, label="each one's baseline, gather")
    use_log_scale(axes)
    axes.set_ylabel("GB/s gathered, higher is better")
    _label_axes(axes, rows)
    _finish(figure, title)
    return figure


def _as_is(row: Row, ms: float) -> float:
    return ms


def _draw_curve(
    axes: Axes, rows: Sequence[Row], impl: str, of: Callable[[Row, float], float], label: str, colour: str
) -> None:
    points = [(comm_sms(row), *point) for row in sorted(rows, key=comm_sms) if (point := spread(row, impl, of))]
    if points:
        x, middle, low, high = np.array(points).T
        whiskers = np.maximum([middle - low, high - middle], 0)
        axes.errorbar(x, middle, whiskers, marker="o", markersize=4, capsize=2, color=colour, label=label)


def _label_axes(axes: Axes, rows: Sequence[Row]) -> None:
    use_log_counts(axes, map(comm_sms, rows), "communication SMs")
    tidy(axes)


def _finish(figure: Figure, title: Sequence[str]) -> None:
    write_title(figure, title)
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    write_legend(figure, entries, SPREAD_NOTE)
