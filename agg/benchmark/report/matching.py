"""Which rows of two runs measure the same thing."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from agg.benchmark.plan.shapes import layer_shape
from agg.benchmark.records.results import Row
from agg.ops.registry import operator_of


class Matching(NamedTuple):
    pairs: list[tuple[Row, Row]]  # old and new, in the new run's order
    only_old: list[Row]
    only_new: list[Row]


def by_setup_and_shape(row: Row) -> Hashable:
    """Whatever the link's latency, so that a run from before links had one is still a reference."""
    link = replace(row.as_link(), latency_us=0.0)
    work = row.op, row.variant, row.epilogue, row.shape, row.mixture, row.routing_digest
    return *work, row.dtype, row.world, row.placement, link


def by_size(row: Row) -> Hashable:
    """As mKernel matches, whatever the set-up: its size is the S of `--shapes`."""
    if row.experts:
        return row.op, row.shape, row.mixture
    is_size = operator_of(row.op).gemm and row.shape == layer_shape(row.op, row.m, row.m, row.m // row.world)
    return (row.op, row.epilogue, row.m) if is_size else by_setup_and_shape(row)


def chose_its_split(row: Row) -> bool:
    return row.option_sources.get("num_comm_sms") in ("auto", "tuned")


def chose_its_mechanism(row: Row) -> bool:
    return row.option_sources.get("mechanism", "default") in ("default", "auto", "tuned")


def one_per_shape(rows: Sequence[Row]) -> list[Row]:
    """Of a shape's several rows, the first with an automatic split, or else the first."""
    chosen: dict[Hashable, Row] = {}
    for row in (*filter(chose_its_split, rows), *rows):
        chosen.setdefault(by_setup_and_shape(row), row)
    return [row for row in rows if chosen[by_setup_and_shape(row)] is row]


def match_rows(old: Sequence[Row], new: Sequence[Row], measures: Callable[[Row], Hashable]) -> Matching:
    """Options are no part of what a row measures. They only tell apart the rows of a shape that was swept."""
    groups: dict[Hashable, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    for side, rows in enumerate((old, new)):
        for row in rows:
            groups[measures(row)][side].append(row)
    partners: dict[int, Row] = {}
    for olds, news in groups.values():
        if len(olds) == len(news) == 1:
            partners[id(news[0])] = olds[0]
            continue
        for likeness in (lambda row: row.id, _given_options, lambda row: repr(sorted(row.options.items()))):
            olds, news = _pair_alike(olds, news, likeness, partners)
    paired = set(map(id, partners.values()))
    return Matching(
        [(partners[id(row)], row) for row in new if id(row) in partners],
        [row for row in old if id(row) not in paired],
        [row for row in new if id(row) not in partners],
    )


def _given_options(row: Row) -> str:
    given = (name for name, source in row.option_sources.items() if source not in ("default", "auto", "tuned"))
    return repr(sorted((name, repr(row.options.get(name))) for name in given))


def _pair_alike(
    olds: list[Row], news: list[Row], likeness: Callable[[Row], Hashable], partners: dict[int, Row]
) -> tuple[list[Row], list[Row]]:
    """Adds to `partners`, and returns the rows that are left."""
    waiting: dict[Hashable, deque[Row]] = defaultdict(deque)
    for row in olds:
        waiting[likeness(row)].append(row)
    for row in news:
        if alike := waiting[likeness(row)]:
            partners[id(row)] = alike.popleft()
    return [row for alike in waiting.values() for row in alike], [row for row in news if id(row) not in partners]
