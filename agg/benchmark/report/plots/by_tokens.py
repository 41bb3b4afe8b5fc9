"""Time or TFLOP/s against M, with a panel per weight: a model's layers over many numbers of tokens."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from agg.benchmark.records.results import Row
from agg.benchmark.report.console import printable
from agg.benchmark.report.labels import Setup
from agg.benchmark.report.plots.figures import tidy, use_log_counts, use_log_scale, write_legend, write_title
from agg.benchmark.report.plots.marks import SPREAD_NOTE, Quantity, Series, reference_label, reference_ms, spread

_MOST_PANELS, _PANELS_ACROSS = 6, 2
_LEAST_POINTS = 4


def token_sweeps(rows: Sequence[Row]) -> list[list[Row]]:
    """The rows of each N and K by M, or nothing unless all of them passed and make such curves."""
    by_weight: dict[tuple[int, int], list[Row]] = {}
    for row in sorted(rows, key=lambda row: (row.n, row.k, row.m)):
        by_weight.setdefault((row.n, row.k), []).append(row)
    curves = all(len({row.m for row in sweep}) == len(sweep) >= _LEAST_POINTS for sweep in by_weight.values())
    passed = all(row.status == "ok" for row in rows)
    return list(by_weight.values()) if curves and passed and len(by_weight) <= _MOST_PANELS else []


def draw_by_tokens(
    setup: Setup, sweeps: Sequence[Sequence[Row]], impls: Sequence[str], quantity: Quantity
) -> Figure:
    down, across = -(-len(sweeps) // _PANELS_ACROSS), min(len(sweeps), _PANELS_ACROSS)
    figure = Figure(figsize=(max(8.0, 5.6 * across), 1.6 + 3.8 * down), layout="constrained")
    legend: dict[str, Artist] = {}
    for index, rows in enumerate(sweeps):
        legend |= _draw_panel(figure.add_subplot(down, across, index + 1), rows, impls, quantity)
    figure.supylabel(quantity.axis_label, fontsize=10)
    write_title(figure, setup.lines)
    write_legend(figure, legend, SPREAD_NOTE)
    return figure


def _draw_panel(axes: Axes, rows: Sequence[Row], impls: Sequence[str], quantity: Quantity) -> dict[str, Artist]:
    legend: dict[str, Artist] = {}
    for label, impl, _, colour, marker, _ in (Series.of(impl, rows) for impl in impls):
        if points := [(row.m, *point) for row in rows if (point := spread(row, impl, quantity.of))]:
            x, middle, low, high = np.array(points).T
            on_top = 3 if impl == impls[0] else 2
            [legend[label]] = axes.plot(x, middle, marker=marker, markersize=5, color=colour, zorder=on_top)
            axes.vlines(x, low, high, colour, linewidth=1)
    if limits := [(row.m, quantity.of(row, ms)) for row in rows if (ms := reference_ms(row))]:
        [legend[reference_label(rows[0])]] = axes.plot(*np.array(limits).T, "k--", linewidth=1, zorder=4)
    first = rows[0]
    axes.set_title(printable(f"{first.label or 'weight'}: N = {first.n}, K = {first.k}"), fontsize=10)
    use_log_counts(axes, [row.m for row in rows], "M: tokens over all ranks")
    if quantity.grows_with_shape:
        use_log_scale(axes)
    else:
        axes.set_ylim(bottom=0)
    tidy(axes)
    return legend
