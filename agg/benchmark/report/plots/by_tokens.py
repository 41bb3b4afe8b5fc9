"""Time or TFLOP/s against M, with a panel per weight: a model's layers over many numbers of tokens."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from agg.benchmark.records.results import Row
from agg.benchmark.report.labels import shorten
from agg.benchmark.report.plots.figures import tidy, use_log_counts, use_log_scale, write_legend, write_title
from agg.benchmark.report.plots.marks import SPREAD_NOTE, Quantity, Series, reference_label, reference_ms, spread

MOST_PANELS, _PANELS_ACROSS = 8, 2
_LEAST_POINTS = 4
# Fewer rows than this are drawn shape by shape, each with its values.
_LEAST_ROWS = 13


class Panel(NamedTuple):
    series: Sequence[Series]  # of one N and K, each by ascending M
    limits: Sequence[Row] = ()
    heading: str = ""


def by_weight(rows: Iterable[Row]) -> dict[tuple[int, int], list[Row]]:
    """The rows of each N and K, by M."""
    found: dict[tuple[int, int], list[Row]] = {}
    for row in sorted(rows, key=lambda row: (row.n, row.k, row.m)):
        found.setdefault((row.n, row.k), []).append(row)
    return found


def token_sweeps(rows: Sequence[Row]) -> list[list[Row]]:
    """As `by_weight`, or nothing unless all rows passed and make such curves."""
    sweeps = list(by_weight(rows).values())
    curves = all(len({row.m for row in sweep}) == len(sweep) >= _LEAST_POINTS for sweep in sweeps)
    passed = all(row.status == "ok" for row in rows)
    return sweeps if curves and passed and len(rows) >= _LEAST_ROWS and len(sweeps) <= MOST_PANELS else []


def draw_by_tokens(
    title: Sequence[str],
    panels: Sequence[Panel],
    quantity: Quantity,
    most_across: int = _PANELS_ACROSS,
    same_scale: bool = False,
) -> Figure:
    down, across = -(-len(panels) // most_across), min(len(panels), most_across)
    figure = Figure(figsize=(max(8.0, min(5.6 * across, 16.0)), 1.6 + 3.8 * down), layout="constrained")
    legend: dict[str, Artist] = {}
    for index, panel in enumerate(panels):
        first = figure.axes[0] if same_scale and index else None
        legend |= _draw_panel(figure.add_subplot(down, across, index + 1, sharey=first), panel, quantity)
    figure.supylabel(quantity.axis_label, fontsize=10)
    write_title(figure, title)
    write_legend(figure, legend, SPREAD_NOTE)
    return figure


def _draw_panel(axes: Axes, panel: Panel, quantity: Quantity) -> dict[str, Artist]:
    legend: dict[str, Artist] = {}
    for index, (label, impl, rows, colour, marker, hatch) in enumerate(panel.series):
        if points := [(row.m, *point) for row in rows if row and (point := spread(row, impl, quantity.of))]:
            x, middle, low, high = np.array(points).T
            line = "dashed" if hatch else "solid"
            [legend[label]] = axes.plot(x, middle, marker=marker, ms=5, c=colour, ls=line, zorder=2 if index else 3)
            axes.vlines(x, low, high, colour, linewidth=1)
    if limits := [(row.m, quantity.of(row, ms)) for row in panel.limits if (ms := reference_ms(row))]:
        [legend[reference_label(panel.limits[0])]] = axes.plot(*np.array(limits).T, "k--", linewidth=1, zorder=4)
    every = [row for series in panel.series for row in series.rows if row]
    first = every[0]
    name = panel.heading + shorten(first.label or "weight", 44)
    axes.set_title(f"{name}: N = {first.n}, K = {first.k}", fontsize=10)
    use_log_counts(axes, [row.m for row in every], "M: tokens over all ranks")
    if quantity.grows_with_shape:
        use_log_scale(axes)
    else:
        axes.set_ylim(bottom=0)
    tidy(axes)
    return legend
