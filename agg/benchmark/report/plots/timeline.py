"""A traced call as a timeline: one line per SM, with the communication CTAs on top."""

from collections.abc import Sequence

from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from agg.benchmark.records.results import Row
from agg.benchmark.records.trace import Span, comm_ctas
from agg.benchmark.report.bound import time_shares
from agg.benchmark.report.console import printable
from agg.benchmark.report.labels import Setup
from agg.benchmark.report.plots.figures import FORMATS, export, write_title

_STYLES = {
    "stage": ("#CC79A7", "stage the own shard"),
    "copy": ("#009E73", "copy"),
    "put": ("#D55E00", "put to another node"),
    "link": ("#A6DDC9", "wait for the rate-limited link"),
    "compute": ("#0072B2", "compute"),
    "sum": ("#56B4E9", "add partial sums"),
    "wait": ("#E69F00", "wait for data"),
    "align": ("#BBBBBB", "wait for the wave"),
}


def render_timeline(
    setup: Setup, row: Row, spans: Sequence[Span], formats: Sequence[str] = FORMATS
) -> list[tuple[str, bytes]]:
    return export(lambda: draw_timeline(setup, row, spans), formats)


def draw_timeline(setup: Setup, row: Row, spans: Sequence[Span]) -> Figure:
    figure = Figure(figsize=(11, 5.6), layout="constrained")
    axes = figure.subplots()
    pullers = comm_ctas(spans)
    # A CTA's last span overwrites its earlier ones, which leaves its end.
    ends_us = {span.cta: span.end_us for span in spans}
    lines = {
        cta: line for line, cta in enumerate(sorted(ends_us, key=lambda cta: (cta not in pullers, ends_us[cta])))
    }
    end_us = max(ends_us.values()) or 1.0
    shares = time_shares(spans)
    for activity, (colour, label) in _STYLES.items():
        if boxes := [_box(span, lines[span.cta], end_us) for span in spans if span.activity == activity]:
            text = f"{label} {shares[activity]:.0%}"
            # As vectors, thousands of boxes would make an SVG of megabytes.
            axes.add_collection(
                PolyCollection(boxes, facecolors=colour, label=text, antialiased=False, rasterized=True)
            )
    idle = Patch(facecolor="white", edgecolor="black", linewidth=0.5, label=f"idle {shares['idle']:.0%}")
    entries = [*axes.collections, idle]
    roles = {"communication": (0, len(pullers)), "compute": (len(pullers), len(lines) - len(pullers))}
    ticks = {first + count / 2: f"{role}\n{count} SMs" for role, (first, count) in roles.items() if count}
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.tick_params(axis="y", length=0)
    axes.axhline(len(pullers), color="black", linewidth=0.8)
    axes.set(xlim=(0, end_us), ylim=(len(lines), 0), xlabel="µs from the first CTA's start")
    bound = f"; bound: {printable(row.trace.bound)}" if row.trace else ""
    write_title(figure, [*setup.lines, f"{row.shape}, one traced call{bound}"])
    figure.legend(
        handles=entries,
        loc="outside lower center",
        ncols=len(entries) if len(entries) < 7 else 4,
        frameon=False,
        fontsize=9,
        title="share of the SMs' time",
    )
    return figure


def _box(span: Span, line: int, end_us: float) -> list[tuple[float, float]]:
    """A little short, so that one tile shows apart from the next."""
    right = max(span.end_us - end_us / 1200, (span.start_us + span.end_us) / 2)
    return [(span.start_us, line), (right, line), (right, line + 1), (span.start_us, line + 1)]
