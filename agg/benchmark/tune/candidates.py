"""The variants of one search, and the choices that follow from their times. Every rank chooses alike."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from agg.benchmark.records.tuning import Variant
from agg.benchmark.tune.space import Space
from agg.config.option_values import AUTO
from agg.config.options import LaunchOptions, as_stored
from agg.config.problem import Problem, Winner, fill_options
from agg.errors import BadInput

_FINALISTS = 6
# A short run this far behind the base will not win the final.
_HOPELESS_RATIO = 1.05


class Candidate(NamedTuple):
    step: int
    given: dict[str, Any]
    options: LaunchOptions


def options_of(variant: Variant) -> LaunchOptions:
    return LaunchOptions(**variant.options)


class Candidates:
    def __init__(
        self,
        search_id: str,
        problem: Problem,
        space: Space,
        variants: Iterable[Variant],
        holder: Winner | None = None,
    ) -> None:
        """The `holder` of the cache's entry runs beside the base, so that only a better variant displaces it."""
        self._search_id, self._problem, self._holder = search_id, problem, holder
        self.base = fill_options(problem, {})
        self.variants = {options_of(variant): variant for variant in variants}
        self._steps = space.steps(self.base.backend)
        self.steps = 1 + len(self._steps)

    @property
    def base_failed(self) -> bool:
        return self.base in self.variants and self.variants[self.base].status != "ok"

    def candidates(self, step: int) -> list[Candidate]:
        """Those not yet tried. They follow from earlier steps alone, so a resumed search goes the same way."""
        givens: list[dict[str, Any]] = [{}]
        if self._holder:
            givens.append({name: self._holder.options[name] for name in self._holder.searched})
        if step:
            earlier = [variant for variant in self._timed() if 0 < variant.step < step or not variant.given]
            best = min(earlier, key=_short_ratio, default=None)
            given, options = (best.given, options_of(best)) if best else ({}, self.base)
            changes = self._steps[step - 1](self._problem, options)
            givens = [{name: its for name, its in (given | change).items() if its != AUTO} for change in changes]
        found: dict[LaunchOptions, Candidate] = {}
        for given in givens:
            options = self._fill(given)
            found.setdefault(options, Candidate(step, given, options))
        return [candidate for options, candidate in found.items() if options not in self.variants]

    def _fill(self, given: dict[str, Any]) -> LaunchOptions:
        """What a back end refuses outright has no defaults. It gets the base's, and is rejected with the reason."""
        try:
            return fill_options(self._problem, given)
        except BadInput:
            return replace(self.base, **given)

    def add(self, candidate: Candidate, **outcome: Any) -> Variant:
        step, given, options = candidate
        variant = Variant(search=self._search_id, step=step, given=given, options=as_stored(options), **outcome)
        self.variants[options] = variant
        return variant

    def update(self, options: LaunchOptions, **outcome: Any) -> Variant:
        self.variants[options] = self.variants[options].model_copy(update=outcome)
        return self.variants[options]

    def finalists(self) -> list[LaunchOptions]:
        """Besides the base."""
        holder = [variant for variant in self._timed() if variant.given and not variant.step]
        rivals = [variant for variant in self._timed() if variant.step and _short_ratio(variant) < _HOPELESS_RATIO]
        return list(map(options_of, [*holder, *sorted(rivals, key=_short_ratio)][:_FINALISTS]))

    def winner(self) -> LaunchOptions:
        """The base, unless a finalist beat it by more than the noise."""
        ratios = {
            options: final.ratio
            for options, variant in self.variants.items()
            if variant.status == "ok" and (final := variant.final) and final.is_ahead
        }
        return min(ratios, key=ratios.__getitem__, default=self.base)

    def _timed(self) -> list[Variant]:
        return [variant for variant in self.variants.values() if variant.status == "ok"]


def _short_ratio(variant: Variant) -> float:
    """The base's is 1, like any that was only compiled."""
    return variant.ratio if variant.given and variant.ratio else 1.0
