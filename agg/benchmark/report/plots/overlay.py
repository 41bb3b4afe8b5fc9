"""Several runs in one plot."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle

from matplotlib.figure import Figure

from agg.benchmark.records.results import Row
from agg.benchmark.report.console import printable
from agg.benchmark.report.labels import Setup, timed_impls
from agg.benchmark.report.matching import one_per_shape
from agg.benchmark.report.plots.by_shape import QUANTITIES, Chart, draw_chart
from agg.benchmark.report.plots.by_tokens import MOST_PANELS, Panel, by_weight, draw_by_tokens, token_sweeps
from agg.benchmark.report.plots.curves import bandwidth_curves, draw_bandwidth_curves
from agg.benchmark.report.plots.marks import PALETTE, Quantity, Series

Runs = Mapping[str, tuple[Setup, Sequence[Row]]]  # by the name that the plot gives each

# More would crowd out the comparison; each run's own plots have the rest.
_OVERLAID = ("fused", "serial")


def overlay_figures(runs: Runs) -> dict[str, Callable[[], Figure]]:
    """Runs overlay those of their own operator."""
    passed = {
        name: (setup, [row for row in rows if row.status == "ok" and row.timings])
        for name, (setup, rows) in runs.items()
    }
    gathers = {name: run for name, run in passed.items() if run[1] and run[0].op == "gather"}
    products = {name: run for name, run in passed.items() if run[1] and run[0].op != "gather"}
    figures: dict[str, Callable[[], Figure]] = {}
    if len(gathers) > 1:
        curves = {
            f"{printable(name)}: {label}": curve
            for name, (_, rows) in gathers.items()
            for label, curve in bandwidth_curves(rows).items()
        }
        figures["bandwidth"] = partial(draw_bandwidth_curves, _title(gathers), curves)
    if len(products) > 1:
        chart = _chart(products)
        panels = _panels(chart) if any(token_sweeps(one_per_shape(rows)) for _, rows in products.values()) else []
        for quantity in QUANTITIES:
            if any(series.impl not in quantity.left_out for series in chart.series):
                figures[quantity.name] = partial(_draw, chart, panels, quantity)
    return figures


def _draw(chart: Chart, panels: Sequence[Panel], quantity: Quantity) -> Figure:
    return draw_by_tokens(chart.title, panels, quantity) if panels else draw_chart(chart, quantity)


def _panels(chart: Chart) -> list[Panel]:
    """The chart's series as curves over tokens, unless the runs have too many weights between them."""
    curves = [by_weight(filter(None, series.rows)) for series in chart.series]
    weights = sorted({weight for curve in curves for weight in curve})
    return [
        Panel(
            [
                series._replace(rows=curve.get(weight, []))
                for series, curve in zip(chart.series, curves, strict=True)
            ]
        )
        for weight in (weights if len(weights) <= MOST_PANELS else [])
    ]


def _title(runs: Runs) -> list[str]:
    first, *others = (setup for setup, _ in runs.values())
    if all(setup == first for setup in others):
        return first.lines
    return [f"{printable(name)}: {setup.one_line}" for name, (setup, _) in runs.items()]


def _chart(runs: Runs) -> Chart:
    shapes = sorted(
        {row.shape for _, rows in runs.values() for row in rows}, key=lambda shape: (shape.flops, shape)
    )
    series = []
    for (name, (_, rows)), colour in zip(runs.items(), cycle(PALETTE), strict=False):
        by_shape = {row.shape: row for row in one_per_shape(rows)}
        timed = timed_impls(rows)
        for impl in [impl for impl in timed if impl in _OVERLAID] or timed[:1]:
            marker, hatch = ("D", "///") if impl == "serial" else ("o", None)
            label = printable(f"{name}: {impl}")
            series.append(Series(label, impl, [by_shape.get(shape) for shape in shapes], colour, marker, hatch))
    series.sort(key=lambda one: one.impl)
    return Chart(_title(runs), list(map(str, shapes)), series, limits=[])
