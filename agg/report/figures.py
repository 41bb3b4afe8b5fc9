"""What all plots share: their title, their files and the look of their axes."""

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from agg.report.labels import Setup

FORMATS = ("png", "svg")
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


def write_title(figure: Figure, setup: Setup, *more: str) -> None:
    columns = int(figure.get_figwidth() * 11)
    lines = [textwrap.fill(line, columns, max_lines=2) for line in (setup.title, setup.subtitle, *more)]
    figure.suptitle("\n".join(lines), fontsize=11)


def tidy(axes: Axes) -> None:
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
