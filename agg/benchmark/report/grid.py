"""A table of text, for a terminal or as Markdown. In both, a file's text stays text."""

import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, zip_longest
from textwrap import TextWrapper
from typing import NamedTuple, TypeVar

from rich.cells import cell_len

from agg.benchmark.report.console import print_report, printable

T = TypeVar("T")

ABSENT = "-"
# An underscore inside a word is no markup, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@!]|(?<![^\W_])_|_(?![^\W_])")


def escape_markdown(text: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


class Grid(NamedTuple):
    """The first column is flush left, and the others flush right."""

    headings: Sequence[Sequence[str]]  # each one's lines
    rows: Sequence[Sequence[str]]
    captions: Sequence[str] = ()  # each row's, which text has once above a run of rows

    @classmethod
    def of(cls, columns: Mapping[tuple[str, ...], Callable[[T], str]], items: Sequence[T]) -> "Grid":
        return cls(list(columns), [[cell(item) for cell in columns.values()] for item in items])

    def with_columns(self, kept: Sequence[int]) -> "Grid":
        rows = [[row[index] for index in kept] for row in self.rows]
        return Grid([self.headings[index] for index in kept], rows, self.captions)

    def without_empty_columns(self) -> "Grid":
        every = range(len(self.headings))
        return self.with_columns([index for index in every if any(row[index] != ABSENT for row in self.rows)])

    @property
    def width(self) -> int:
        return sum(self._column_widths()) + 2 * len(self.headings) - 2

    def _column_widths(self) -> list[int]:
        return [
            max(cell_len(printable(cell)) for cell in (*heading, *(row[index] for row in self.rows)))
            for index, heading in enumerate(self.headings)
        ]

    def text(self) -> str:
        """As wide as it needs, so no digit is cut off. rich's tables take a second per thousand rows."""
        heading_lines = list(zip_longest(*map(reversed, self.headings), fillvalue=""))[::-1]
        lines = [list(map(printable, line)) for line in (*heading_lines, *self.rows)]
        widths = self._column_widths()
        padded = [
            "  ".join(
                " " * (width - cell_len(cell)) + cell if index else cell + " " * (width - cell_len(cell))
                for index, (cell, width) in enumerate(zip(line, widths, strict=True))
            ).rstrip()
            for line in lines
        ]
        for index, (before, caption) in enumerate(pairwise(["", *self.captions]), len(heading_lines)):
            if caption != before:
                padded[index] = f"{printable(caption)}\n{padded[index]}"
        padded.insert(len(heading_lines), "-" * self.width)
        return "\n".join(padded) + "\n"

    def markdown(self) -> str:
        lines = [
            [escape_markdown(" ".join(heading)) for heading in self.headings],
            ["---", *["--:"] * (len(self.headings) - 1)],
            *(map(escape_markdown, row) for row in self.rows),
        ]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)


class Notes(NamedTuple):
    """Lines of text: a list in Markdown."""

    lines: Sequence[str]
    heading: str = ""

    def text(self) -> str:
        indent = "  " if self.heading else ""
        lines = [*filter(None, [self.heading]), *(indent + line for line in self.lines)]
        return "".join(printable(line) + "\n" for line in lines) if self.lines else ""

    def wrapped(self, columns: int) -> "Notes":
        """Between words, and with a hanging indent, where a terminal would break anywhere."""
        width = max(columns - 2 * bool(self.heading), 20)
        wrapper = TextWrapper(width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        return self._replace(lines=[part for line in self.lines for part in wrapper.wrap(printable(line))])

    def markdown(self) -> str:
        heading = f"{escape_markdown(self.heading)}\n\n" if self.heading else ""
        return heading + "".join(f"- {escape_markdown(line)}\n" for line in self.lines) if self.lines else ""


Part = Grid | Notes


def as_text(parts: Sequence[Part]) -> str:
    return "\n".join(filter(None, (part.text() for part in parts)))


def print_parts(parts: Sequence[Part]) -> None:
    """A pipe gets each sentence on one line."""
    if sys.stdout.isatty():
        columns = shutil.get_terminal_size().columns
        parts = [part.wrapped(columns) if isinstance(part, Notes) else part for part in parts]
    print_report(as_text(parts))


def as_markdown(parts: Sequence[Part]) -> str:
    return "\n".join(filter(None, (part.markdown() for part in parts)))
