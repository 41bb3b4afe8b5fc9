"""Tables in Markdown, in which a file's text stays text."""

import re
from collections.abc import Iterable, Sequence

from agg.report.console import printable

# An underscore inside a word is no markup, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@!]|(?<![^\W_])_|_(?![^\W_])")


def escape(text: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column is flush left, and the others flush right."""
    lines = [
        [escape(heading.replace("\n", " ")) for heading in headings],
        ["---", *["--:"] * (len(headings) - 1)],
        *([escape(cell) for cell in row] for row in rows),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
