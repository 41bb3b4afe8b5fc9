"""A tuning in words and tables."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from agg.benchmark.records.tuning import Final, Search, Tuning, Variant
from agg.benchmark.report.grid import ABSENT, Grid, Notes, Part
from agg.benchmark.report.labels import Setup, format_error, format_ms, setup_of


def as_assignments(options: Mapping[str, Any]) -> str:
    """As `--option` takes them."""
    return ",".join(f"{name}={str(value).lower()}" for name, value in options.items())


def describe_variant(variant: Variant) -> str:
    return f"{as_assignments(variant.given) or 'the default'}: {variant.status}. {variant.reason}"


class Outcome(NamedTuple):
    search: Search
    variants: Sequence[Variant]

    @property
    def counts(self) -> Counter[str]:
        return Counter(variant.status for variant in self.variants)

    @property
    def base(self) -> Variant | None:
        return next((variant for variant in self.variants if not variant.given), None)

    @property
    def winner(self) -> Variant | None:
        return next((variant for variant in self.variants if variant.options == self.search.winner), None)

    @property
    def changes(self) -> dict[str, Any]:
        """The winner's options that are not the base's."""
        base = self.base.options if self.base else {}
        return {name: value for name, value in (self.search.winner or {}).items() if base.get(name) != value}


def outcomes_by_setup(tuning: Tuning) -> dict[Setup, list[Outcome]]:
    groups: dict[Setup, list[Outcome]] = {}
    for search in tuning.searches:
        groups.setdefault(setup_of(search, search.device), []).append(Outcome(search, tuning.variants_of(search)))
    return groups


def _of_final(who: str, show: Callable[[Final], str]) -> Callable[[Outcome], str]:
    return lambda outcome: show(variant.final) if (variant := getattr(outcome, who)) and variant.final else ABSENT


COLUMNS: dict[tuple[str, ...], Callable[[Outcome], str]] = {
    ("M x N x K",): lambda outcome: str(outcome.search.shape),
    ("layer",): lambda outcome: outcome.search.label or ABSENT,
    ("variants",): lambda outcome: str(len(outcome.variants)),
    ("rejected",): lambda outcome: str(outcome.counts["rejected"]),
    ("failed",): lambda outcome: str(outcome.counts["failed"]),
    ("untried",): lambda outcome: str(outcome.search.untried or ABSENT),
    ("seconds",): lambda outcome: f"{outcome.search.seconds:.0f}",
    ("default", "ms"): _of_final("base", lambda final: format_ms(final.median_ms)),
    ("tuned", "ms"): _of_final("winner", lambda final: format_ms(final.median_ms)),
    ("tuned /", "default"): _of_final("winner", lambda final: f"{final.ratio:.3f}"),
    ("error",): _of_final("winner", lambda final: format_error(final.error or None)),
    ("status",): lambda outcome: outcome.search.status,
}


def summarise_tuning(tuning: Tuning) -> list[Part]:
    parts: list[Part] = []
    for setup, outcomes in outcomes_by_setup(tuning).items():
        lines = (
            [setup.title, f"{setup.device}; compiled only"]
            if tuning.environment.get("compile_only")
            else setup.lines
        )
        verdicts = list(filter(None, map(_verdict, outcomes)))
        parts += [Notes(lines), Grid.of(COLUMNS, outcomes).without_empty_columns(), Notes(verdicts)]
    return parts


def _verdict(outcome: Outcome) -> str | None:
    search, base = outcome.search, outcome.base
    if search.status == "failed" and base:
        return f"{search.shape}: {describe_variant(base)}"
    if search.winner is None:
        return None
    if search.unfused and search.is_faster_unfused:
        share = f"{search.unfused.ratio:.3f} of the winner's time"
        return f"{search.shape}: a gather and then cuBLAS takes {share}, so the operators will run that."
    if outcome.changes:
        return f"{search.shape}: the winner has {as_assignments(outcome.changes)}."
    why = "no variant beat it by more than the noise" if outcome.counts["ok"] > 1 else "no other variant ran"
    return f"{search.shape}: the default stays, since {why}."
