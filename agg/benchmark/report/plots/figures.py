"""What all plots share: their title, their files and the look of their axes."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from agg.benchmark.records.results import Row
from agg.benchmark.report.labels import label_of, shorten

FORMATS = ("png", "svg")
# A line breaks neither between a figure and its unit, nor before it.
_FIGURE, _GLUE = re.compile(r" ([0-9.]+) (?=µs|GB/s)"), "\N{NO-BREAK SPACE}"
_SETTINGS = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "svg.hashsalt": "agg"}


def export(draw: Callable[[], Figure], formats: Sequence[str] = FORMATS) -> list[tuple[str, bytes]]:
    """Each format's extension and contents."""
    images = {extension: io.BytesIO() for extension in formats}
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        # The PNG shows a box for a character that the font lacks, and the SVG keeps it.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = draw()
        for extension, image in images.items():
            figure.savefig(image, format=extension, dpi=130, metadata={"Date": None})
    return [(extension, image.getvalue()) for extension, image in images.items()]


def write_title(figure: Figure, title: Sequence[str]) -> None:
    columns = int(figure.get_figwidth() * 11)
    lines = [textwrap.fill(_FIGURE.sub(rf"{_GLUE}\1{_GLUE}", line), columns, max_lines=2) for line in title]
    figure.suptitle("\n".join(lines).replace(_GLUE, " "), fontsize=11)


def tick_lines(row: Row) -> list[str]:
    """A row's label, narrow enough to stand below its marks."""
    return textwrap.wrap(label_of(row) or "", 22, break_on_hyphens=False)


def write_legend(figure: Figure, entries: Mapping[str, Artist], note: str) -> None:
    """Below the axes, in as many columns as fit."""
    labels = [shorten(label, 64) for label in entries]
    column_inches = 0.6 + 0.065 * max(map(len, labels), default=0)
    lines = -(-len(entries) // max(1, int(figure.get_figwidth() / column_inches)))
    figure.legend(
        entries.values(),
        labels,
        loc="outside lower center",
        ncols=-(-len(entries) // lines) if entries else 1,
        frameon=False,
        fontsize=9,
        title=note,
        title_fontsize=9,
    )


def use_log_scale(axes: Axes) -> None:
    """With plain numbers, and enough of them to read values off."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    steps = (1,) if high > 3000 * low else (1, 2, 5) if high > 10 * low else (1, 1.5, 2, 3, 4, 5, 6, 8)
    axes.yaxis.set_major_locator(LogLocator(subs=steps, numticks=30))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())


def use_log_counts(axes: Axes, counts: Iterable[int], label: str, most_ticks: int = 12) -> None:
    """An x axis with a tick at each count that has room for one."""
    every = sorted(set(counts))
    least_step, ticks = (every[-1] / every[0]) ** (1 / (most_ticks - 1)), every[:1]
    for count in every[1:]:
        if count >= ticks[-1] * least_step:
            ticks.append(count)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(label)


def tidy(axes: Axes) -> None:
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
