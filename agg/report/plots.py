"""Time and TFLOP/s by shape, one mark per implementation."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from agg.records.results import Row
from agg.report.console import printable
from agg.report.labels import Setup, format_ratio, timed_impls

FORMATS = ("png", "svg")
SPREAD_PERCENTILES = (10, 90)
# Okabe and Ito's colours, which stay distinct with any common colour blindness, each with its own marker.
_STYLES = {
    "fused": ("#D55E00", "o"),
    "gemm": ("#0072B2", "s"),
    "gather": ("#009E73", "v"),
    "serial": ("#777777", "D"),
    "copy": ("#CC79A7", "^"),
}
_OTHER_STYLE = ("#E69F00", "P")
_SETTINGS = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "svg.hashsalt": "agg"}
_SLOT_WIDTH = 0.76
_MOST_LABELS = 40


@dataclass(frozen=True)
class Quantity:
    name: str
    axis_label: str
    of: Callable[[Row, float], float]  # from a time in milliseconds
    left_out: tuple[str, ...] = ()
    bars: bool = False  # from zero; otherwise points on a log scale


QUANTITIES = (
    Quantity("time", "time per call (ms), lower is better", lambda row, ms: ms),
    Quantity(
        "tflops",
        "TFLOP/s per rank, higher is better",
        lambda row, ms: row.shape.flops / ms / 1e9,
        left_out=("gather", "copy"),
        bars=True,
    ),
)


def render(setup: Setup, rows: Sequence[Row]) -> Iterator[tuple[str, bytes]]:
    """The end of each file's name, such as `time.png`, and its contents."""
    for quantity in QUANTITIES:
        if not _drawn_impls(rows, quantity):
            continue
        with matplotlib.rc_context(_SETTINGS):  # type: ignore[arg-type]
            figure = draw(setup, rows, quantity)
            for extension in FORMATS:
                image = io.BytesIO()
                figure.savefig(image, format=extension, dpi=130, metadata={"Date": None})
                yield f"{quantity.name}.{extension}", image.getvalue()


def draw(setup: Setup, rows: Sequence[Row], quantity: Quantity) -> Figure:
    figure = Figure(figsize=(min(max(8.0, 1.5 + 1.35 * len(rows)), 24.0), 5.0), layout="constrained")
    axes = figure.subplots()
    impls = _drawn_impls(rows, quantity)
    width = _SLOT_WIDTH / max(len(impls), 3)
    for index, impl in enumerate(impls):
        _draw_impl(axes, rows, quantity, impl, (index - (len(impls) - 1) / 2) * width, width)
    _draw_limit(axes, rows, quantity)
    _label_axes(axes, rows, quantity)
    figure.suptitle(f"{setup.title}\n{setup.subtitle}", fontsize=11)
    low, high = SPREAD_PERCENTILES
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(
        handles,
        labels,
        loc="outside lower center",
        ncols=len(labels),
        frameon=False,
        title=f"medians; whiskers span the {low}th to {high}th percentile",
        title_fontsize=9,
    )
    return figure


def _drawn_impls(rows: Sequence[Row], quantity: Quantity) -> list[str]:
    return [
        impl for impl in timed_impls(row for row in rows if row.status == "ok") if impl not in quantity.left_out
    ]


def _draw_impl(axes: Axes, rows: Sequence[Row], quantity: Quantity, impl: str, offset: float, width: float) -> None:
    points = []
    for slot, row in enumerate(rows):
        if row.timings and (median_ms := row.median_ms(impl)):
            ends = [quantity.of(row, ms) for ms in np.percentile(row.timings[impl].samples_ms, SPREAD_PERCENTILES)]
            points.append((slot + offset, quantity.of(row, median_ms), min(ends), max(ends)))
    x, middle, low, high = np.array(points).T
    colour, marker = _STYLES.get(impl, _OTHER_STYLE)
    if quantity.bars:
        axes.bar(x, middle, width * 0.92, color=colour, label=printable(impl))
    else:
        axes.plot(x, middle, marker, color=colour, markersize=6, label=printable(impl))
    whiskers = np.maximum([middle - low, high - middle], 0)
    axes.errorbar(
        x, middle, whiskers, fmt="none", ecolor="black" if quantity.bars else colour, capsize=4, linewidth=1
    )


def _draw_limit(axes: Axes, rows: Sequence[Row], quantity: Quantity) -> None:
    """Ranks that share a device have no link, which leaves the GEMM alone as the bound to draw."""
    linked = rows[0].link != "none"
    times_ms = [row.limit_ms if linked else row.median_ms("gemm") for row in rows]
    limits = {slot: quantity.of(rows[slot], ms) for slot, ms in enumerate(times_ms) if ms}
    if limits:
        slots = np.array(list(limits))
        label = "limit: max(gemm, link)" if linked else "limit: gemm (no link)"
        axes.hlines(list(limits.values()), slots - 0.44, slots + 0.44, "black", "dashed", linewidth=1, label=label)


def _label_axes(axes: Axes, rows: Sequence[Row], quantity: Quantity) -> None:
    slots = range(0, len(rows), -(-len(rows) // _MOST_LABELS))
    axes.set_xticks(slots, [_tick(rows[slot]) for slot in slots], fontsize=8, rotation=90 if len(rows) > 16 else 0)
    axes.set_xlim(-0.55, len(rows) - 0.45)
    axes.set_xlabel("M x N x K")
    axes.set_ylabel(quantity.axis_label)
    if not quantity.bars:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        steps = (1,) if high > 3000 * low else (1, 2, 5) if high > 5 * low else np.arange(1, 10, 0.5)
        axes.yaxis.set_major_locator(LogLocator(subs=tuple(steps), numticks=30))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _tick(row: Row) -> str:
    if row.status != "ok":
        return f"{row.shape}\n{row.status}"
    lines = [str(row.shape)]
    if row.launched and "comm_ctas" in row.launched:
        lines.append(f"{row.launched['comm_ctas']} comm SMs")
    if row.limit_ratio:
        lines.append(f"limit ratio {format_ratio(row.limit_ratio)}")
    return "\n".join(lines)
