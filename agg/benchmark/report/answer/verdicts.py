"""The answer in sentences: what a world saves, and for each layer who wins and from where fusing pays."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from agg.benchmark.report.answer.studies import FORWARD, Entry, Study, Total
from agg.benchmark.report.labels import format_ms, shorten
from agg.benchmark.report.ranking import FUSED, NO_DIFFERENCE, TOO_FEW_SAMPLES, UNFUSED

NO_LINK = "These ranks have no link between them, so the times say nothing about what overlap buys."


class Headline(NamedTuple):
    """Of one world and pass, at its largest token count."""

    world: int
    pass_name: str
    figure: str
    unit: str
    where: str
    reach: str

    def __str__(self) -> str:
        return f"World {self.world}, {self.pass_name}: {self.figure} {self.unit} {self.where}. {self.reach}"


def headlines(study: Study) -> list[Headline]:
    if not study.model or not study.has_link:
        return []
    by_pass = {name: study.totals(name) for name in study.passes}
    judged = {entry.row.world for entry in study.entries if entry.ranking and entry.ranking.is_judged}
    return [
        _headline(name, [total for total in every if total.world == world])
        for world in sorted(judged - {1})
        for name, every in by_pass.items()
        if any(total.speedup for total in every if total.world == world)
    ]


def _headline(pass_name: str, totals: Sequence[Total]) -> Headline:
    last = next(total for total in reversed(totals) if total.speedup)
    share = 1 - 1 / (last.speedup or 1)
    figure = f"{format_ms(last.saved_ms, 3)} ms" if last.saved_ms else "nothing"
    unit, where = f"saved per {'step' if last.blocks else 'block'}", f"at {count_tokens(last.tokens)}"
    where += f", {share:.{0 if share >= 0.01 else 1}%} of these layers' time" if last.saved_ms else ""
    saving = [total.tokens for total in totals if total.saved_ms]
    reach = f"Overlap saves time {_where(saving, [total.tokens for total in totals])}."
    return Headline(last.world, pass_name, figure, unit, where, reach if saving else "Nothing beats unfused.")


def count_tokens(count: int) -> str:
    return f"{count} token{'s' * (count != 1)}"


def _where(chosen: Sequence[int], every: Sequence[int]) -> str:
    """`chosen` is a part of `every`, and both ascend."""
    if len(every) > 1 and list(every[-len(chosen) :]) == list(chosen) and chosen:
        return f"from {count_tokens(chosen[0])}"
    runs = [list(run) for is_chosen, run in groupby(every, chosen.__contains__) if is_chosen]
    return f"at {' and '.join(map(_span, runs))} token{'s' * (list(chosen) != [1])}"


def _span(tokens: Sequence[int]) -> str:
    return str(tokens[0]) if len(tokens) == 1 else f"{tokens[0]} to {tokens[-1]}"


def _contested(curve: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in curve if entry.ranking and entry.ranking.timings.keys() >= {FUSED, UNFUSED}]


def _paying(curve: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in curve if entry.ranking and entry.ranking.fusing_pays]


def crossover(curve: Sequence[Entry]) -> Entry | None:
    """The first of the entries from which `fused` beats `serial` at every larger token count."""
    first = None
    for entry in reversed(curve):
        if not _paying([entry]):
            break
        first = entry
    return first


def when_fusing_pays(curve: Sequence[Entry]) -> str | None:
    """None where `fused` and `serial` were never both timed, or only once each."""
    if not (contested := _contested(curve)):
        return None
    if paying := _paying(contested):
        return _where([entry.tokens for entry in paying], [entry.tokens for entry in curve])
    lost = any(entry.ranking and entry.ranking.fusing_pays is False for entry in contested)
    if not lost and all(winner_of(entry) == TOO_FEW_SAMPLES for entry in contested):
        return None
    return "at none of these" if lost else NO_DIFFERENCE


def winner_of(entry: Entry) -> str:
    return shorten(entry.ranking.winner) if entry.ranking else entry.row.status


def is_contest(curve: Iterable[Entry]) -> bool:
    """A product that only `serial` computes has no winner to name."""
    return any(not entry.ranking or entry.ranking.timings.keys() != {UNFUSED} for entry in curve)


def layer_sentences(study: Study, world: int) -> list[str]:
    sentences = []
    for product, curve in study.curves(world).items():
        if is_contest(curve):
            sentence = f"{product}: {_by_tokens(curve, winner_of)}."
            if study.has_link and world > 1 and (pays := when_fusing_pays(curve)) not in (None, NO_DIFFERENCE):
                sentence += f" Fusing pays {pays}."
            if options := _by_tokens(curve, lambda entry: entry.options):
                sentence += f" Fused is fastest with {options}."
            sentences.append(sentence)
    return sentences


def _by_tokens(curve: Iterable[Entry], verdict: Callable[[Entry], str]) -> str:
    runs = groupby(curve, verdict)
    return ", ".join(f"{text} at {_span([entry.tokens for entry in run])}" for text, run in runs if text)


def describe_pass(study: Study, pass_name: str) -> str:
    blocks = "such blocks" if len(study.routed_rows) == len(study.rows) else "blocks"
    step = f" A step has {study.blocks} {blocks}." if study.blocks and pass_name == FORWARD else ""
    return f"{study.scope}, {pass_name}: {', '.join(study.layers)}.{step}"
