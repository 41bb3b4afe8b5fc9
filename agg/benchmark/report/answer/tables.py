"""The answer in tables, for the terminal and the page alike."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from agg.benchmark.report.answer.studies import Entry, Study, Total
from agg.benchmark.report.answer.verdicts import is_contest, when_fusing_pays, winner_of
from agg.benchmark.report.grid import ABSENT, Grid
from agg.benchmark.report.labels import format_ms, format_ratio
from agg.benchmark.report.nccl_estimate import ESTIMATE_HEADING
from agg.benchmark.report.ranking import FUSED


def block_table(study: Study, pass_name: str) -> Grid:
    columns: dict[tuple[str, ...], Callable[[Total], str]] = {
        ("world",): lambda total: str(total.world),
        ("tokens",): lambda total: str(total.tokens),
        ("unfused", "ms"): lambda total: format_ms(total.unfused_ms),
        ("best choice", "ms"): lambda total: format_ms(total.best_ms),
        ("speedup",): lambda total: format_ratio(total.speedup),
        ("saved per", "step ms" if study.blocks else "block ms"): _saved,
        ESTIMATE_HEADING: lambda total: format_ms(total.nccl_estimate_ms, 3),
    }
    return Grid.of(columns, study.totals(pass_name)).without_empty_columns()


def _saved(total: Total) -> str:
    return "0" if total.saved_ms == 0 else format_ms(total.saved_ms, 3)


def speedup_of(entry: Entry) -> float | None:
    return entry.unfused_ms / entry.best_ms if entry.unfused_ms and entry.best_ms else None


def shape_table(study: Study) -> Grid:
    """For shapes that belong to no model, and so have no sum."""
    columns: dict[tuple[str, ...], Callable[[Entry], str]] = {
        ("M x N x K",): lambda entry: str(entry.row.shape),
        ("product",): lambda entry: str(entry.product),
        ("world",): lambda entry: str(entry.row.world),
        ("winner",): winner_of,
        ("unfused", "ms"): lambda entry: format_ms(entry.unfused_ms),
        ("best choice", "ms"): lambda entry: format_ms(entry.best_ms),
        ("speedup",): lambda entry: format_ratio(speedup_of(entry)),
        (FUSED, "ms"): lambda entry: format_ms(entry.row.median_ms(FUSED)),
        ("limit", "ratio"): lambda entry: format_ratio(entry.row.limit_ratio if entry.row.has_link else None),
        ESTIMATE_HEADING: lambda entry: format_ms(study.estimate_ms(entry), 3),
    }
    return Grid.of(columns, study.entries).without_empty_columns()


class LayerLine(NamedTuple):
    product: str
    fusing_pays: str | None
    entries: list[Entry | None]  # one per token count


class LayerMatrix(NamedTuple):
    world: int
    tokens: list[int]
    lines: list[LayerLine]


def layer_matrix(study: Study, world: int) -> LayerMatrix:
    curves = {product: curve for product, curve in study.curves(world).items() if is_contest(curve)}
    tokens = sorted({entry.tokens for curve in curves.values() for entry in curve})
    lines = []
    for product, curve in curves.items():
        by_tokens = {entry.tokens: entry for entry in curve}
        pays = when_fusing_pays(curve) if curve[0].row.has_link else None
        lines.append(LayerLine(str(product), pays, [by_tokens.get(count) for count in tokens]))
    return LayerMatrix(world, tokens, lines)


class Comparison(NamedTuple):
    title: str
    keys: list[str]  # what each letter in the table stands for
    grid: Grid


def side_by_side(studies: Sequence[Study]) -> list[Comparison]:
    """Of the studies that sum the same layers of one model, or have bare shapes in common."""
    groups: dict[Hashable, list[Study]] = {}
    for study in studies:
        for pass_name in study.passes if study.model else [""]:
            products = frozenset(study.products_in(pass_name)) if study.model else None
            groups.setdefault((study.model, pass_name, products), []).append(study)
    found = (_compare(group, key[1]) for key, group in groups.items() if len(group) > 1)  # type: ignore[index]
    return [comparison for comparison in found if comparison.grid.rows]


def _compare(studies: Sequence[Study], pass_name: str) -> Comparison:
    figures = [_figures(study, pass_name) for study in studies]
    names = [chr(ord("A") + index) if index < 26 else str(index + 1) for index in range(len(studies))]
    headings: list[tuple[str, ...]] = [("world",), ("tokens",) if studies[0].model else ("shape",)]
    headings += [heading for name in names for heading in ((name, "best ms"), (name, "speedup"))]
    headings += [(f"{name} / A", "best") for name in names[1:]]
    rows = []
    for key in dict.fromkeys(key for one in figures for key in one):
        cells = [one.get(key, (None, None)) for one in figures]
        if sum(best_ms is not None for best_ms, _ in cells) > 1:
            first_ms = cells[0][0]
            ratios = [format_ratio(ms / first_ms) if ms and first_ms else ABSENT for ms, _ in cells[1:]]
            rows.append([*key, *(text for ms, up in cells for text in (format_ms(ms), format_ratio(up))), *ratios])
    keys = [
        f"{name}: {study.run}; {study.name}; {study.setup.one_line}"
        for name, study in zip(names, studies, strict=True)
    ]
    title = f"{studies[0].name}, one block, {pass_name}" if studies[0].model else "Shapes"
    return Comparison(title, keys, Grid(headings, rows))


def _figures(study: Study, pass_name: str) -> dict[tuple[str, str], tuple[float | None, float | None]]:
    """The best choice's time, and its speedup over that study's own unfused time."""
    if study.model:
        return {(str(t.world), str(t.tokens)): (t.best_ms, t.speedup) for t in study.totals(pass_name)}
    return {(str(e.row.world), f"{e.product} {e.row.shape}"): (e.best_ms, speedup_of(e)) for e in study.entries}
