"""One search: build each step's variants, prune them with short runs, and hold a final."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from agg.benchmark.plan.job import Method
from agg.benchmark.precompile.compiling import Built, Kernel, Request, compile_kernels
from agg.benchmark.records.tuning import Search, Variant
from agg.benchmark.report.progress import SearchProgress
from agg.benchmark.report.searches import describe_variant
from agg.benchmark.tune.candidates import Candidate, Candidates
from agg.benchmark.tune.faults import Fault
from agg.benchmark.tune.journal import Journal
from agg.benchmark.tune.space import Space
from agg.config.options import LaunchOptions, as_stored
from agg.config.problem import Problem, Winner
from agg.config.tiles import check_shared_memory
from agg.errors import BadInput

if TYPE_CHECKING:
    from agg.benchmark.tune.evaluator import Evaluator

T = TypeVar("T")

# The longest that a sweep's method takes, and the most of a budget that is kept for the final.
_FINAL_S, _FINAL_SHARE = 7.0, 0.3
_FEWEST_FINAL_ROUNDS = 6


def _alone(decide: Callable[[], T], what: str) -> T:
    return decide()


@dataclass
class Setting:
    """What the searches of one run share."""

    space: Space
    journal: Journal
    progress: SearchProgress
    # Has one rank decide, and gives its answer to all.
    agree: Callable[[Callable[[], Any], str], Any] = _alone
    compiles: bool = True  # the interpreter does not
    races_unfused: bool = False  # whether each winner then meets a gather and cuBLAS
    built: dict[tuple[object, ...], Built] = field(default_factory=dict)


class Searcher:
    """Collective. Without an evaluator it only compiles."""

    def __init__(
        self, search: Search, problem: Problem, setting: Setting, budget_s: float, holder: Winner | None = None
    ) -> None:
        self._search, self._problem, self._setting, self._budget_s = search, problem, setting, budget_s
        self._candidates = Candidates(
            search.id, problem, setting.space, setting.journal.tuning.variants_of(search), holder
        )
        self._started_s, self._steps_done, self._untried = time.monotonic(), 0.0, 0
        self._steps_s = budget_s

    def run(self, evaluator: "Evaluator | None") -> Search:
        status, winner = "unfinished", None
        try:
            if evaluator:
                self._steps_s -= min(_FINAL_S, _FINAL_SHARE * self._budget_s)
            for step in range(self._candidates.steps):
                if not self._candidates.base_failed:
                    self._take_step(step, evaluator)
            if evaluator and not self._candidates.base_failed:
                self._hold_final(evaluator)
                winner = None if self._candidates.base_failed else as_stored(self._candidates.winner())
            if evaluator and winner and self._setting.races_unfused and not self._search.lone_finals:
                self._race_unfused(evaluator, self._candidates.winner())
            done = "out of budget" if self._untried else "finished" if evaluator else "compiled"
            status = "failed" if self._candidates.base_failed else done
        finally:
            search = self._record(status=status, winner=winner, now=True)
        return search

    def _take_step(self, step: int, evaluator: "Evaluator | None") -> None:
        candidates = [candidate for candidate in self._candidates.candidates(step) if self._fits(candidate)]
        if step and candidates:
            self._setting.progress.note(f"{self._search.shape}: step {step}, {len(candidates)} to try", True)
        self._compile(step, [candidate.options for candidate in candidates], timed=bool(evaluator))
        for index, candidate in enumerate(candidates):
            self._steps_done = step + index / len(candidates)
            built = self._setting.built.get(self._binary(candidate.options))
            if built is None or (
                evaluator and step and not self._setting.agree(self._has_time, "check the budget")
            ):
                self._untried += 1
            elif refusal := built.refusal or self._overflow(candidate.options, built.shared_bytes or 0):
                self._add(candidate, status="rejected", reason=refusal, shared_bytes=built.shared_bytes)
            elif evaluator:
                self._run_short(candidate, built, evaluator)
            else:
                self._add(candidate, status="ok", shared_bytes=built.shared_bytes)

    def _fits(self, candidate: Candidate) -> bool:
        try:
            self._problem.check(candidate.options)
        except BadInput as error:
            self._add(candidate, status="rejected", reason=str(error))
            return False
        return True

    def _overflow(self, options: LaunchOptions, shared_bytes: int) -> str | None:
        device = self._problem.device
        try:
            check_shared_memory(options.tile, options.num_stages, shared_bytes, device.name, device.shared_bytes)
        except BadInput as error:
            return str(error)
        return None

    def _binary(self, options: LaunchOptions) -> tuple[object, ...]:
        return self._problem.device.arch, self._problem.device.shared_bytes, *options.binary

    def _compile(self, step: int, variants: Sequence[LaunchOptions], timed: bool) -> None:
        """The base whatever the budget says, and the others while that leaves time to run them."""
        setting = self._setting
        wanted = {key: options for options in variants if (key := self._binary(options)) not in setting.built}
        if not setting.compiles:
            setting.built |= dict.fromkeys(wanted, Built(None, None))
            return
        until_s = self._steps_s if step else math.inf
        kernels = [Kernel(self._problem, options) for options in wanted.values()]
        request = Request(kernels, (until_s - self._elapsed_s) / (2 if timed else 1))
        done: list[tuple[int, Built]] = []

        def go_on() -> bool:
            self._show(f"compiling, {len(done)} of {len(wanted)}")
            return self._elapsed_s < until_s

        def compile_wanted() -> list[tuple[int, Built]]:
            if go_on():
                done.extend(compile_kernels(request, go_on))
            return done

        if wanted:
            keys = list(wanted)
            setting.built |= {
                keys[index]: Built(*built) for index, built in setting.agree(compile_wanted, "compile")
            }

    def _run_short(self, candidate: Candidate, built: Built, evaluator: "Evaluator") -> None:
        try:
            median_ms, ratio = evaluator.short_run(candidate.options, self._candidates.base)
        except Fault as fault:
            self._add(candidate, **fault.outcome, shared_bytes=built.shared_bytes)
            if fault.fatal:
                raise
        else:
            self._add(
                candidate,
                status="ok",
                shared_bytes=built.shared_bytes,
                median_ms=median_ms,
                ratio=ratio if candidate.given else 1.0,
            )

    def _hold_final(self, evaluator: "Evaluator") -> None:
        self._steps_done = self._candidates.steps
        self._show("timing the finalists")
        for options in self._candidates.variants:
            self._candidates.update(options, final=None)
        finalists = self._candidates.finalists()
        for rivals in [[rival] for rival in finalists] if self._search.lone_finals and finalists else [finalists]:
            self._race(evaluator, rivals)

    def _race(self, evaluator: "Evaluator", rivals: Sequence[LaunchOptions]) -> None:
        """If the race goes wrong, each runs again alone beside the base, to find which was at fault."""
        entrants = [self._candidates.base, *rivals]
        method = Method(**self._setting.agree(lambda: self._final_counts(entrants), "plan the final"))
        try:
            for options, final in zip(entrants, evaluator.final(entrants, method), strict=True):
                self._candidates.update(options, final=final)
        except Fault as fault:
            if len(rivals) <= 1:
                self._report(self._candidates.update(entrants[-1], **fault.outcome))
            if fault.fatal:
                self._search = self._search.model_copy(update={"lone_finals": True})
                raise
            for rival in rivals if len(rivals) > 1 else ():
                self._race(evaluator, [rival])

    def _race_unfused(self, evaluator: "Evaluator", winner: LaunchOptions) -> None:
        self._show("timing a gather and cuBLAS")
        method = Method(**self._setting.agree(lambda: self._final_counts([winner, winner]), "plan the final"))
        try:
            self._search = self._search.model_copy(update={"unfused": evaluator.unfused_final(winner, method)})
        except Fault as fault:
            self._setting.progress.note(f"{self._search.shape}: a gather and cuBLAS failed. {fault.reason}")
            if fault.fatal:  # the next workers then leave it out
                self._search = self._search.model_copy(update={"lone_finals": True})
                raise

    def _final_counts(self, entrants: Sequence[LaunchOptions]) -> dict[str, int]:
        """A sweep's own, if the budget has room for them."""
        left_s = self._budget_s - self._elapsed_s
        if left_s >= _FINAL_S:
            return {}
        round_ms = sum(self._candidates.variants[options].median_ms or 0 for options in entrants)
        # Evicting the cache and starting together take a fifth of a millisecond per call.
        rounds = int(max(0, left_s) * 1000 / (round_ms + 0.2 * len(entrants)))
        return {"warmup": rounds // 3, "iters": min(max(_FEWEST_FINAL_ROUNDS, rounds - rounds // 3), 500)}

    @property
    def _elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    def _has_time(self) -> bool:
        return self._elapsed_s < self._steps_s

    def _add(self, candidate: Candidate, **outcome: Any) -> None:
        self._report(self._candidates.add(candidate, **outcome))

    def _report(self, variant: Variant) -> None:
        if variant.reason:
            self._setting.progress.note(f"{self._search.shape}: {describe_variant(variant)}")
        self._show(f"{len(self._candidates.variants)} variants")
        self._record(status="unfinished", winner=None, now=False)

    def _show(self, doing: str) -> None:
        searches = [search.id for search in self._setting.journal.tuning.searches]
        done = min(1, max(self._steps_done / (self._candidates.steps + 0.5), self._elapsed_s / self._budget_s))
        done += searches.index(self._search.id)
        self._setting.progress.show(done / len(searches), f"{self._search.shape}: {doing}")

    def _record(self, now: bool, **outcome: Any) -> Search:
        seconds = round(self._search.seconds + self._elapsed_s, 1)
        search = self._search.model_copy(update=outcome | {"seconds": seconds, "untried": self._untried})
        self._setting.journal.record(search, list(self._candidates.variants.values()), now)
        return search


class Shares:
    """Each search gets an equal part of what the earlier ones have left of the budget."""

    def __init__(self, budget_s: float, tuning_searches: Sequence[Search]) -> None:
        self._deadline_s = time.monotonic() + budget_s
        self.open = [search for search in tuning_searches if search.status in ("unfinished", "out of budget")]

    def of(self, search: Search) -> float:
        return max(1e-3, (self._deadline_s - time.monotonic()) / (len(self.open) - self.open.index(search)))
