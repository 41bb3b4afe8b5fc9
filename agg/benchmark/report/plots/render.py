"""Which plots a set of rows gets."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from agg.benchmark.records.results import Row
from agg.benchmark.records.trace import load_trace
from agg.benchmark.records.tuning import Tuning
from agg.benchmark.report.labels import Setup
from agg.benchmark.report.matching import chose_its_mechanism, chose_its_split
from agg.benchmark.report.plots.by_shape import QUANTITIES, draw, drawn_impls
from agg.benchmark.report.plots.candidates import draw_candidates, timed_variants
from agg.benchmark.report.plots.curves import draw_bandwidth, draw_split, split_sweeps
from agg.benchmark.report.plots.figures import export
from agg.benchmark.report.plots.limits import draw_limits, layer_sweeps
from agg.benchmark.report.plots.mechanisms import draw_mechanisms, mechanism_contests
from agg.benchmark.report.plots.overlay import Runs, overlay_figures
from agg.benchmark.report.plots.timeline import render_timeline
from agg.benchmark.report.searches import outcomes_by_setup


def render(setup: Setup, rows: Sequence[Row]) -> Iterator[tuple[str, bytes]]:
    """The end of each file's name, such as `time.png`, and its contents."""
    return _export_all(_figures(setup, rows))


def render_limits(groups: Mapping[Setup, Sequence[Row]]) -> Iterator[tuple[str, bytes]]:
    """As `render`, for the plot that holds all of a run's operators."""
    sweeps = layer_sweeps(groups)
    return _export_all({"limit": partial(draw_limits, next(iter(groups)), sweeps)} if sweeps else {})


def render_overlays(runs: Runs) -> Iterator[tuple[str, bytes]]:
    """As `render`, for the plots that hold several runs."""
    return _export_all(overlay_figures(runs))


def render_candidates(tuning: Tuning) -> Iterator[tuple[str, bytes]]:
    """As `render`, for each search that timed anything."""
    return _export_all(
        {
            f"field-{outcome.search.shape}": partial(draw_candidates, setup, outcome)
            for setup, outcomes in outcomes_by_setup(tuning).items()
            for outcome in outcomes
            if timed_variants(outcome)
        }
    )


def _export_all(figures: dict[str, Callable[[], Figure]]) -> Iterator[tuple[str, bytes]]:
    for name, figure in figures.items():
        for extension, image in export(figure):
            yield f"{name}.{extension}", image


def render_traces(setup: Setup, rows: Sequence[Row], folder: Path) -> Iterator[tuple[str, bytes]]:
    """As `render`, for the traces that are still in `folder`. Files are numbered as the rows are."""
    for number, row in enumerate(rows, start=1):
        if row.trace and os.path.isfile(path := folder / row.trace.file):
            for extension, image in render_timeline(setup, row, load_trace(path)):
                yield f"timeline-{number}-{row.shape}.{extension}", image


def _as_by_default(rows: Sequence[Row], is_automatic: Callable[[Row], bool]) -> list[Row]:
    """The plots by shape show a shape only as it runs by default, if that was among its rows."""
    automatic = {row.shape for row in rows if is_automatic(row)}
    return [row for row in rows if is_automatic(row) or row.shape not in automatic]


def _figures(setup: Setup, rows: Sequence[Row]) -> dict[str, Callable[[], Figure]]:
    if setup.op == "gather":
        passed = [row for row in rows if row.status == "ok"]
        return {"bandwidth": partial(draw_bandwidth, setup, passed)} if passed else {}
    # Layers of one shape share a measurement, which is drawn once.
    rows = [row for row in rows if not row.same_as] or rows
    figures: dict[str, Callable[[], Figure]] = {}
    if contests := mechanism_contests(rows):
        figures["mechanisms"] = partial(draw_mechanisms, setup, contests)
    if sweeps := split_sweeps(rows):
        figures["split"] = partial(draw_split, setup, sweeps)
        rows = _as_by_default(rows, chose_its_split)
    rows = _as_by_default(rows, chose_its_mechanism)
    for quantity in QUANTITIES:
        # A routing may leave nothing to multiply.
        if drawn_impls(rows, quantity) and any(quantity.of(row, 1.0) for row in rows):
            figures[quantity.name] = partial(draw, setup, rows, quantity)
    return figures
