"""Time and TFLOP/s by shape, one mark per implementation."""

from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from agg.records.results import Row
from agg.report.figures import tidy, use_log_scale, write_legend, write_title
from agg.report.labels import Setup, format_ratio, timed_impls
from agg.report.marks import SPREAD_NOTE, Quantity, draw_impls, draw_limit

_MOST_LABELS = 40
# Up to this many shapes, each mark carries its value and a quantity may have a panel per shape.
_MOST_DETAILED = 12
_PANELS_ACROSS = 4
# Beside a bar this many times as tall, another is too short to see.
_MOST_BAR_RATIO = 50
_GATHERS = ("gather", "copy")


QUANTITIES = (
    Quantity("time", "time per call (ms), lower is better", lambda row, ms: ms, grows_with_shape=True),
    Quantity(
        "tflops",
        "TFLOP/s per rank, higher is better",
        lambda row, ms: row.shape.flops / ms / 1e9,
        left_out=_GATHERS,
    ),
)


def draw(setup: Setup, rows: Sequence[Row], quantity: Quantity) -> Figure:
    """Bars from zero, on which a gap of a few percent shows; points on a log scale where bars would vanish."""
    detailed = len(rows) <= _MOST_DETAILED
    bars = all(map(_suits_bars, rows)) and (detailed or not quantity.grows_with_shape)
    panels = [[row] for row in rows] if bars and quantity.grows_with_shape else [list(rows)]
    down = -(-len(panels) // _PANELS_ACROSS)
    across = -(-len(panels) // down)
    wanted_inches = (
        max(2.1, 0.55 * len(drawn_impls(rows, quantity))) * across if len(panels) > 1 else 1.5 + 1.45 * len(rows)
    )
    figure = Figure(figsize=(min(max(8.0, wanted_inches), 24.0), 1.6 + 3.6 * down), layout="constrained")
    impls = drawn_impls(rows, quantity)
    legend: dict[str, Artist] = {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(down, across, index + 1)
        legend |= draw_impls(axes, panel, quantity, impls, bars, detailed)
        legend |= draw_limit(axes, panel, quantity)
        _label_axes(axes, panel, bars)
    figure.supylabel(quantity.axis_label, fontsize=10)
    write_title(figure, setup)
    scales = ", each on its own scale" if len(panels) > 1 else ""
    write_legend(figure, legend, f"Shapes are M x N x K{scales}. {SPREAD_NOTE}")
    return figure


def _suits_bars(row: Row) -> bool:
    times_ms = [ms for impl in row.timings or {} if impl not in _GATHERS and (ms := row.median_ms(impl))]
    return not times_ms or max(times_ms) <= _MOST_BAR_RATIO * min(times_ms)


def drawn_impls(rows: Sequence[Row], quantity: Quantity) -> list[str]:
    return [
        impl for impl in timed_impls(row for row in rows if row.status == "ok") if impl not in quantity.left_out
    ]


def _label_axes(axes: Axes, rows: Sequence[Row], bars: bool) -> None:
    slots = range(0, len(rows), -(-len(rows) // _MOST_LABELS))
    axes.set_xticks(slots, [_tick(rows[slot]) for slot in slots], fontsize=9, rotation=90 if len(rows) > 15 else 0)
    axes.set_xlim(-0.52, len(rows) - 0.48)
    axes.margins(y=0.09)
    axes.tick_params(axis="y", labelsize=9)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    if not bars:
        use_log_scale(axes)
    if not axes.has_data():
        axes.set_yticks([])
    tidy(axes)


def _tick(row: Row) -> str:
    if row.status != "ok":
        return f"{row.shape}\n{row.status}"
    lines = [str(row.shape)]
    if row.launched and "comm_ctas" in row.launched:
        lines.append(f"{row.launched['comm_ctas']} comm SMs")
    if row.limit_ratio:
        lines.append(f"limit ratio {format_ratio(row.limit_ratio)}")
    return "\n".join(lines)
