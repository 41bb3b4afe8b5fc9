"""What is drawn inside a plot's axes: medians, their spread and the limit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from agg.benchmark.records.results import Row
from agg.benchmark.report.console import printable
from agg.config.backends import COPY_ENGINE, SMS, WARPS

SPREAD_PERCENTILES = (10, 90)
SPREAD_NOTE = "Medians; whiskers span the {}th to {}th percentile.".format(*SPREAD_PERCENTILES)
# Okabe and Ito's colours, which stay distinct with any common colour blindness, each with its own marker.
_STYLES = {
    "fused": ("#D55E00", "o"),
    "gemm": ("#0072B2", "s"),
    "gather": ("#009E73", "v"),
    "reduce-scatter": ("#009E73", "v"),
    "all-reduce": ("#009E73", "v"),
    "all-to-all": ("#009E73", "v"),
    "serial": ("#777777", "D"),
    "pipelined": ("#56B4E9", "<"),
    "async-tp": ("#E69F00", ">"),
    "torch-one-shot": ("#E69F00", ">"),
    "torch-two-shot": ("#CC79A7", "^"),
    "copy": ("#CC79A7", "^"),
    "copy-engine": ("#CC79A7", "d"),
}
MECHANISM_STYLES = {
    SMS: ("sms: the fastest split of the SMs", "#D55E00", "o"),
    WARPS: ("warps: spare warps of every SM", "#009E73", "s"),
    COPY_ENGINE: ("copy-engine: the driver's copies", "#CC79A7", "d"),
}
PALETTE = list(dict.fromkeys(colour for colour, _ in _STYLES.values()))
_OTHER_STYLES = (("#F0E442", "P"), ("#332288", "X"), ("#882255", "*"), ("#999933", "h"))
_SLOT_WIDTH = 0.84


@dataclass(frozen=True)
class Quantity:
    name: str
    axis_label: str
    of: Callable[[Row, float], float]  # from a time in milliseconds
    left_out: tuple[str, ...] = ()
    grows_with_shape: bool = False  # too much for shapes to share a linear axis


class Series(NamedTuple):
    """One implementation of one run."""

    label: str
    impl: str
    rows: Sequence[Row | None]  # one per slot along the axis
    colour: str
    marker: str
    hatch: str | None = None

    @classmethod
    def of(cls, impl: str, rows: Sequence[Row]) -> "Series":
        others = sorted({impl, *(name for row in rows for name in row.timings or {})} - _STYLES.keys())
        style = _STYLES.get(impl) or _OTHER_STYLES[others.index(impl) % len(_OTHER_STYLES)]
        return cls(printable(impl), impl, rows, *style)


def draw_series(
    axes: Axes, every: Sequence[Series], quantity: Quantity, bars: bool, values: bool
) -> dict[str, Artist]:
    """Returns the legend's entries."""
    width = _SLOT_WIDTH / max(len(every), 3)
    legend: dict[str, Artist] = {}
    for index, (label, impl, rows, colour, marker, hatch) in enumerate(every):
        points = [
            (slot, *point) for slot, row in enumerate(rows) if row and (point := spread(row, impl, quantity.of))
        ]
        if not points:
            continue
        slots, middle, low, high = np.array(points).T
        x = slots + (index - (len(every) - 1) / 2) * width
        if bars:
            legend[label] = axes.bar(x, middle, width * 0.92, color=colour, hatch=hatch, edgecolor="white", lw=0)[0]
        else:
            legend[label] = axes.plot(x, middle, marker, c=colour)[0]
        whiskers = np.maximum([middle - low, high - middle], 0)
        axes.errorbar(x, middle, whiskers, fmt="none", ecolor="black" if bars else colour, capsize=3, linewidth=1)
        if values:
            for at, value, top in zip(x, middle, np.maximum(middle, high), strict=True):
                _write_value(axes, value, (at, top))
    return legend


def spread(row: Row, impl: str, of: Callable[[Row, float], float]) -> tuple[float, float, float] | None:
    """The median and the whiskers' ends, in the units of `of`."""
    if not (timing := row.timing(impl)):
        return None
    ends = [of(row, ms) for ms in np.percentile(timing.times_ms, SPREAD_PERCENTILES)]
    return of(row, timing.median_ms), min(ends), max(ends)


def _write_value(axes: Axes, value: float, above: tuple[float, float]) -> None:
    text = f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.1 else f"{value:.2g}"
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    axes.annotate(
        text, above, (0, 4), textcoords="offset points", ha="center", va="bottom", fontsize=8, bbox=backing
    )


def reference_ms(row: Row) -> float | None:
    """The limit. Ranks that share a device have no link and so no limit, and get the GEMM alone instead."""
    return row.median_ms("gemm") if row.link == "none" else row.limit_ms


def reference_label(row: Row) -> str:
    return "gemm alone" if row.link == "none" else "limit: max(gemm, link)"


def draw_limit(axes: Axes, rows: Sequence[Row], quantity: Quantity) -> dict[str, Artist]:
    limits = {slot: quantity.of(row, ms) for slot, row in enumerate(rows) if (ms := reference_ms(row))}
    if not limits:
        return {}
    slots = np.array(list(limits))
    lines = axes.hlines(list(limits.values()), slots - 0.46, slots + 0.46, "black", "dashed", linewidth=1)
    return {reference_label(rows[0]): lines}
