"""The plot of a search: every variant that ran, against the default."""

from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from agg.benchmark.records.tuning import Variant
from agg.benchmark.report.console import printable
from agg.benchmark.report.labels import Setup
from agg.benchmark.report.plots.figures import tidy, use_log_scale, write_legend, write_title
from agg.benchmark.report.searches import Outcome, as_assignments

_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999", "#8C564B")


def timed_variants(outcome: Outcome) -> list[Variant]:
    return [variant for variant in outcome.variants if variant.status == "ok" and variant.ratio and variant.given]


def draw_candidates(setup: Setup, outcome: Outcome) -> Figure:
    figure = Figure(figsize=(10, 5.8), layout="constrained")
    short_runs, final = figure.subplots(1, 2, width_ratios=(3, 1))
    entries = _draw_short_runs(short_runs, timed_variants(outcome))
    entries |= _draw_final(final, outcome)
    final.set_visible("finalist" in entries or "winner" in entries)
    for axes in (short_runs, final):
        entries["the default"] = axes.axhline(1, color="black", linestyle="dashed", linewidth=1)
        tidy(axes)
    counts = outcome.counts
    tally = f"{len(outcome.variants)} variants, {counts['rejected']} rejected and {counts['failed']} failed"
    write_title(figure, [f"{outcome.search.shape}: {tally}", *setup.lines])
    changes = printable(as_assignments(outcome.changes)).replace(",", ", ")
    note = "" if outcome.winner is None else f"The winner has {changes}." if changes else "The default stays."
    write_legend(figure, entries, note if len(note) < 150 else note[:149] + "…")
    return figure


def _draw_short_runs(axes: Axes, variants: Sequence[Variant]) -> dict[str, Artist]:
    by_tile: dict[str, list[tuple[int, float]]] = {}
    for place, variant in enumerate(sorted(variants, key=lambda variant: variant.ratio or 0), start=1):
        tile = printable(f"{variant.options.get('block_m')}x{variant.options.get('block_n')} tile")
        by_tile.setdefault(tile, []).append((place, variant.ratio or 0))
    entries: dict[str, Artist] = {
        tile: axes.plot(*zip(*points, strict=True), "o", markersize=4, color=_COLOURS[index % len(_COLOURS)])[0]
        for index, (tile, points) in enumerate(by_tile.items())
    }
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    low, high = axes.get_ylim()
    if high > 3 * low:
        use_log_scale(axes)
    axes.set(
        xlabel="variants in their short runs, fastest first", ylabel="time over the default's, lower is better"
    )
    return entries


def _draw_final(axes: Axes, outcome: Outcome) -> dict[str, Artist]:
    rivals = [(variant.final, variant) for variant in timed_variants(outcome) if variant.final]
    entries: dict[str, Artist] = {}
    for place, (final, variant) in enumerate(sorted(rivals, key=lambda rival: rival[0].ratio), start=1):
        label, marker, size = ("winner", "*", 14) if variant is outcome.winner else ("finalist", "o", 5)
        whisker = final.ratio * abs(final.error or 0)
        drawn = axes.errorbar(place, final.ratio, whisker, marker=marker, markersize=size, capsize=3, color="black")
        entries[label] = drawn.lines[0]
    axes.set(
        xlabel="finalists, with 95% intervals", xticks=range(1, len(rivals) + 1), xlim=(0.4, len(rivals) + 0.6)
    )
    return entries
