"""The answer in tables, for the terminal and the page alike."""

from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_uppercase
from typing import NamedTuple

from agg.benchmark.report.answer.studies import Entry, Study, Total
from agg.benchmark.report.answer.verdicts import is_contest, when_fusing_pays, winner_of
from agg.benchmark.report.grid import ABSENT, Grid
from agg.benchmark.report.labels import format_ms, format_ratio
from agg.benchmark.report.nccl_estimate import ESTIMATE_HEADING
from agg.benchmark.report.ranking import FUSED

_MOST_SIDE_BY_SIDE = 6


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
        ("experts",): lambda entry: f"{entry.row.top_k} of {entry.row.experts}" if entry.row.experts else ABSENT,
        ("imbalance",): lambda entry: format_ratio(entry.row.imbalance),
        ("winner",): winner_of,
        ("unfused", "ms"): lambda entry: format_ms(entry.unfused_ms),
        ("best choice", "ms"): lambda entry: format_ms(entry.best_ms),
        ("speedup",): lambda entry: format_ratio(speedup_of(entry)),
        (FUSED, "ms"): lambda entry: format_ms(entry.row.median_ms(FUSED)),
        (FUSED, "fastest with"): lambda entry: entry.options or ABSENT,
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


Place = tuple[int, int, str]  # a world, a size to sort by, and that size in words
Figures = dict[Place, tuple[float | None, float | None]]  # the best choice's time, and its speedup


class Comparison(NamedTuple):
    title: str
    caption: str
    keys: list[str]  # what each letter in the table stands for
    grid: Grid


def side_by_side(studies: Sequence[Study]) -> list[Comparison]:
    """Each part of the models' blocks for each pass, and the bare shapes, wherever several studies have them."""
    groups: dict[tuple[str, str | None], list[Study]] = {}
    for study in studies:
        for pass_name in study.passes if study.model else (None,):
            groups.setdefault((study.scope, pass_name), []).append(study)
    return [
        _compare(part, pass_name)
        for (_, pass_name), group in groups.items()
        for part in _narrow_enough(group)
        if len(part) > 1
    ]


def _narrow_enough(studies: list[Study]) -> list[list[Study]]:
    """Too many for one table go by model, unless that would leave one out."""
    by_model = [
        [study for study in studies if study.model == model] for model in dict.fromkeys(s.model for s in studies)
    ]
    return by_model if len(studies) > _MOST_SIDE_BY_SIDE and min(map(len, by_model)) > 1 else [studies]


def _compare(studies: Sequence[Study], pass_name: str | None) -> Comparison:
    """A ratio is given only between times for the same work."""
    names = [ascii_uppercase[index] if index < 26 else str(index + 1) for index in range(len(studies))]
    figures = dict(zip(names, (_figures(study, pass_name) for study in studies), strict=True))
    columns: dict[tuple[str, ...], Callable[[Place], str]] = {
        ("world",): lambda place: str(place[0]),
        ("tokens",) if pass_name else ("shape",): lambda place: place[2],
    }
    for name, own in figures.items():
        columns[name, "best ms"] = partial(_shown, own, format_ms, 0)
        columns[name, "speedup"] = partial(_shown, own, format_ratio, 1)
    for index, (name, study) in enumerate(zip(names, studies, strict=True)):
        alike = (names[earlier] for earlier in range(index) if _same_work(studies[earlier], study, pass_name))
        if first := next(alike, None):
            columns[f"{name} / {first}", "best"] = partial(_ratio, figures[name], figures[first])
    keys = [
        f"{name}: {study.run}; {_work_of(study, pass_name)}; {study.setup._replace(routing=None).one_line}"
        for name, study in zip(names, studies, strict=True)
    ]
    grid = Grid.of(columns, sorted({place for own in figures.values() for place in own}))
    title = f"{studies[0].scope.lower()}, {pass_name}" if pass_name else "shapes"
    caption = "The best choice's time, and its speedup over the same run's unfused time."
    caption += " Attention does not count." * bool(pass_name) + " Each section below says what was measured."
    return Comparison(title, caption, keys, grid.without_empty_columns())


def _same_work(one: Study, other: Study, pass_name: str | None) -> bool:
    """Bare shapes meet line by line. Two configs of one family have one name, so the weights must agree too."""
    if pass_name is None:
        return not _figures(one, None).keys().isdisjoint(_figures(other, None))
    ours, theirs = (
        {(e.row.world, e.product): (e.row.n, e.row.k, e.row.mixture) for e in study.entries}
        for study in (one, other)
    )
    same_layers = one.model == other.model and one.products_in(pass_name) == other.products_in(pass_name)
    return same_layers and all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys())


def _work_of(study: Study, pass_name: str | None) -> str:
    return f"{study.name} ({', '.join(study.layers)})" if pass_name else study.name


def _figures(study: Study, pass_name: str | None) -> Figures:
    if pass_name:
        return {(t.world, t.tokens, str(t.tokens)): (t.best_ms, t.speedup) for t in study.totals(pass_name)}
    return {
        (e.row.world, e.row.shape.flops, f"{e.product} {e.row.shape}"): (e.best_ms, speedup_of(e))
        for e in study.entries
    }


def _shown(figures: Figures, form: Callable[[float | None], str], index: int, place: Place) -> str:
    return form(figures[place][index]) if place in figures else ABSENT


def _ratio(figures: Figures, first: Figures, place: Place) -> str:
    (ms, _), (first_ms, _) = (one.get(place, (None, None)) for one in (figures, first))
    return format_ratio(ms / first_ms) if ms and first_ms else ABSENT
