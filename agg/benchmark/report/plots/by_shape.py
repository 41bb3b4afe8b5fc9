"""Time and TFLOP/s by shape, one mark per implementation."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from agg.benchmark.records.results import GATHERS, Row
from agg.benchmark.report.labels import Setup, format_ratio, option_lines, shorten, swept_options, timed_impls
from agg.benchmark.report.plots.by_tokens import Panel, draw_by_tokens, token_sweeps
from agg.benchmark.report.plots.figures import tick_lines, tidy, use_log_scale, write_legend, write_title
from agg.benchmark.report.plots.marks import SPREAD_NOTE, Quantity, Series, draw_limit, draw_series
from agg.config.backends import SMS

_MOST_LABELS = 40
# Up to this many shapes, each mark carries its value and a quantity may have a panel per shape.
_MOST_DETAILED = 12
_PANELS_ACROSS = 4
# Beside a bar this many times as tall, another is too short to see.
_MOST_BAR_RATIO = 50


QUANTITIES = (
    Quantity("time", "time per call (ms), lower is better", lambda row, ms: ms, grows_with_shape=True),
    Quantity(
        "tflops",
        "TFLOP/s per rank, higher is better",
        Row.tflops_at,
        left_out=GATHERS,
    ),
)


class Chart(NamedTuple):
    title: Sequence[str]
    ticks: Sequence[str]
    series: Sequence[Series]
    limits: Sequence[Row]  # whose limit is drawn in each slot, if any is

    def slot(self, index: int) -> "Chart":
        one = slice(index, index + 1)
        series = [series._replace(rows=series.rows[one]) for series in self.series]
        return Chart(self.title, self.ticks[one], series, self.limits[one])


def draw(setup: Setup, rows: Sequence[Row], quantity: Quantity) -> Figure:
    impls, swept = drawn_impls(rows, quantity), swept_options(rows)
    if sweeps := token_sweeps(rows):
        panels = [Panel([Series.of(impl, sweep) for impl in impls], sweep) for sweep in sweeps]
        return draw_by_tokens(setup.lines, panels, quantity)
    ticks = [_tick(row, swept) for row in rows]
    return draw_chart(Chart(setup.lines, ticks, [Series.of(impl, rows) for impl in impls], rows), quantity)


def draw_chart(chart: Chart, quantity: Quantity) -> Figure:
    """Bars from zero, on which a gap of a few percent shows; points on a log scale where bars would vanish."""
    chart = chart._replace(series=[series for series in chart.series if series.impl not in quantity.left_out])
    slots = [chart.slot(index) for index in range(len(chart.ticks))]
    detailed = len(slots) <= _MOST_DETAILED
    bars = all(map(_suits_bars, slots)) and (detailed or not quantity.grows_with_shape)
    panels = slots if bars and quantity.grows_with_shape else [chart]
    down = -(-len(panels) // _PANELS_ACROSS)
    across = -(-len(panels) // down)
    wanted_inches = max(2.1, 0.55 * len(chart.series)) * across if len(panels) > 1 else 1.5 + 1.45 * len(slots)
    size = min(max(8.0, wanted_inches), 24.0), 1.2 + 0.2 * len(chart.title) + 3.6 * down
    figure = Figure(figsize=size, layout="constrained")
    legend: dict[str, Artist] = {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(down, across, index + 1)
        legend |= draw_series(axes, panel.series, quantity, bars, detailed)
        if panel.limits:
            legend |= draw_limit(axes, panel.limits, quantity)
        _label_axes(axes, panel.ticks, bars)
    figure.supylabel(quantity.axis_label, fontsize=10)
    write_title(figure, chart.title)
    scales = ", each on its own scale" if len(panels) > 1 else ""
    timings = (row.timing(series.impl) for series in chart.series for row in series.rows if row)
    spread = f" {SPREAD_NOTE}" if any(timing and timing.samples_ms for timing in timings) else ""
    write_legend(figure, legend, f"Shapes are M x N x K{scales}.{spread}")
    return figure


def _suits_bars(slot: Chart) -> bool:
    products = [(series.rows[0], series.impl) for series in slot.series if series.impl not in GATHERS]
    times_ms = [ms for row, impl in products if row and (ms := row.median_ms(impl))]
    return not times_ms or max(times_ms) <= _MOST_BAR_RATIO * min(times_ms)


def drawn_impls(rows: Sequence[Row], quantity: Quantity) -> list[str]:
    return [
        impl for impl in timed_impls(row for row in rows if row.status == "ok") if impl not in quantity.left_out
    ]


def _label_axes(axes: Axes, ticks: Sequence[str], bars: bool) -> None:
    step = -(-len(ticks) // _MOST_LABELS)
    axes.set_xticks(range(0, len(ticks), step), ticks[::step], fontsize=9, rotation=90 if len(ticks) > 15 else 0)
    axes.set_xlim(-0.52, len(ticks) - 0.48)
    axes.margins(y=0.09)
    axes.tick_params(axis="y", labelsize=9)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    if not bars:
        use_log_scale(axes)
    if not axes.has_data():
        axes.set_yticks([])
    tidy(axes)


def _tick(row: Row, swept: Sequence[str]) -> str:
    if row.status != "ok":
        return f"{row.shape}\n{row.status}"
    lines = [str(row.shape), *tick_lines(row), *option_lines(row, swept)]
    if row.imbalance:
        lines.append(f"imbalance {format_ratio(row.imbalance)}")
    if row.mechanism != SMS:
        lines.append(shorten(row.mechanism, 22))
    elif row.launched and "comm_ctas" in row.launched:
        lines.append(f"{row.launched['comm_ctas']} comm SMs")
    if row.limit_ratio:
        lines.append(f"limit ratio {format_ratio(row.limit_ratio)}")
    return "\n".join(lines)
