"""A model's layers in one picture: how far the fused kernel and its rivals are from the limit, against M."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from agg.benchmark.records.results import Row
from agg.benchmark.report.labels import Setup
from agg.benchmark.report.plots.by_tokens import MOST_PANELS, Panel, draw_by_tokens, token_sweeps
from agg.benchmark.report.plots.marks import Quantity, Series

_IMPLS = ("fused", "serial", "pipelined")
_PANELS_ACROSS = 4
_RATIO = Quantity(
    "limit",
    "time over the limit, lower is better",
    lambda row, ms: ms / (row.limit_ms or ms),
    grows_with_shape=True,
)


def layer_sweeps(groups: Mapping[Setup, Sequence[Row]]) -> list[list[Row]]:
    """Each weight's rows by M, or nothing unless all have a limit and the set-ups differ in the operator alone."""
    if len({setup._replace(op="") for setup in groups}) != 1:
        return []
    found = [token_sweeps([row for row in rows if not row.same_as]) for rows in groups.values()]
    sweeps = [sweep for of_operator in found for sweep in of_operator]
    have_limits = all(row.limit_ratio for sweep in sweeps for row in sweep)
    return sweeps if all(found) and have_limits and len(sweeps) <= MOST_PANELS else []


def draw_limits(setup: Setup, sweeps: Sequence[Sequence[Row]]) -> Figure:
    panels = [Panel([Series.of(impl, rows) for impl in _IMPLS], rows, f"{rows[0].op}\n") for rows in sweeps]
    return draw_by_tokens(setup._replace(op="").lines, panels, _RATIO, _PANELS_ACROSS, same_scale=True)
