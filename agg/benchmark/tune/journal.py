"""The file that holds a tuning as it grows, and from which it resumes."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from agg.benchmark.records import store
from agg.benchmark.records.tuning import Search, Tuning, Variant
from agg.benchmark.report.console import print_note, print_report
from agg.benchmark.report.grid import as_text
from agg.benchmark.report.searches import summarise_tuning
from agg.benchmark.tune.space import Space
from agg.config.problem import Problem
from agg.config.tuning_cache import key_of
from agg.errors import BadInput
from agg.files import check_output

_SAVE_EVERY_S = 1.0
_OUTCOME = {"status", "seconds", "untried", "winner", "label", "lone_finals"}


def new_search(search_id: str, label: str | None, problem: Problem) -> Search:
    case: dict[str, Any] = key_of(problem) | {"link_latency_us": problem.link.modelled_latency_us}
    return Search(id=search_id, label=label, **case)


def new_tuning(searches: Sequence[Search], space: Space, environment: dict[str, Any]) -> Tuning:
    created = datetime.now(UTC).isoformat(timespec="seconds")
    return Tuning(
        created=created, environment=environment, space=space.as_text(), searches=[*searches], variants=[]
    )


@dataclass(frozen=True)
class TuningFile:
    path: Path
    overwrite: bool = False
    resume: bool = False

    def begin(self, fresh: Tuning) -> Tuning:
        """`fresh`, or the file's earlier run of the same: by itself if that was interrupted, else if asked."""
        check_output(self.path, overwrite=True)
        if self.overwrite or not os.path.exists(self.path):
            return fresh
        try:
            earlier = store.as_tuning(store.read_document(self.path), self.path)
        except BadInput as error:
            raise error if self.resume else self._exists() from None
        if not self.resume and all(search.status != "unfinished" for search in earlier.searches):
            raise self._exists()
        if difference := _difference(earlier, fresh):
            raise BadInput(
                f"{self.path} holds a search with {difference}. Resume it with the command that made it, "
                "choose another --out, or add --force to overwrite it."
            )
        return earlier

    def _exists(self) -> BadInput:
        return BadInput(
            f"{self.path} exists. Choose another --out, add --force to overwrite it, or add --resume to go on "
            "with a search that ran out of budget."
        )

    def conclude(self, tuning: Tuning) -> bool:
        print_report(as_text(summarise_tuning(tuning)))
        print_note(f"Saved {self.path}")
        return all(search.status != "failed" for search in tuning.searches)

    def stopped(self) -> None:
        print_note(f"Stopped. The variants so far are in {self.path}. The same command, without --force, goes on.")


def _difference(earlier: Tuning, fresh: Tuning) -> str | None:
    if earlier.space != fresh.space:
        return "another space"
    if earlier.environment.get("compile_only") != fresh.environment.get("compile_only"):
        return "--compile-only" if earlier.environment.get("compile_only") else "timings"
    if [search.id for search in earlier.searches] != [search.id for search in fresh.searches]:
        return f"the shapes {', '.join(search.id for search in earlier.searches)}"
    for then, now in zip(earlier.searches, fresh.searches, strict=True):
        for name, value in then.model_dump(exclude=_OUTCOME).items():
            if value != getattr(now, name):
                return f"{name} {value}, and this one has {getattr(now, name)}"
    return None


class Journal:
    """Every rank keeps one, and the one with a path writes it."""

    def __init__(self, tuning: Tuning, path: Path | None) -> None:
        self.tuning, self._path, self._saved_s = tuning, path, -_SAVE_EVERY_S

    def record(self, search: Search, variants: Sequence[Variant], now: bool) -> None:
        self.tuning.searches[:] = [search if known.id == search.id else known for known in self.tuning.searches]
        self.tuning.variants[:] = [*(kept for kept in self.tuning.variants if kept.search != search.id), *variants]
        if self._path and self.tuning.variants and (now or time.monotonic() > self._saved_s + _SAVE_EVERY_S):
            store.save(self.tuning, self._path, overwrite=True)
            self._saved_s = time.monotonic()
