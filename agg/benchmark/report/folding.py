"""A table that is too wide for a terminal, as several narrower ones that keep every cell."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from agg.benchmark.report.grid import ABSENT, Grid

Heading = Sequence[str]


def fold(grid: Grid, naming: Collection[Heading], caption: Heading, width: int) -> list[Grid]:
    """Each part repeats the `naming` columns, but for `caption`, which becomes a line above its rows."""
    if grid.width <= width:
        return [grid]
    if caption in grid.headings:
        at = grid.headings.index(caption)
        grid = grid._replace(captions=[f"{'others' if row[at] == ABSENT else row[at]}:" for row in grid.rows])
    names = [index for index, heading in enumerate(grid.headings) if heading in naming and heading != caption]
    figures = [index for index, heading in enumerate(grid.headings) if heading not in naming]
    # Equal shares of the columns, so that no part is a stub.
    for count in range(1, len(figures) + 1):
        cuts = [len(figures) * part // count for part in range(count + 1)]
        parts = [grid.with_columns(names + figures[start:end]) for start, end in pairwise(cuts)]
        if all(part.width <= width for part in parts):
            return parts
    return [grid.with_columns(names + figures)]
