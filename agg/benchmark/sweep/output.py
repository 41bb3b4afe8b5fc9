"""Where a sweep's rows go. Only the launcher and rank 0 use it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agg.benchmark.plan.job import Job
from agg.benchmark.plan.resolve import PlannedRow
from agg.benchmark.records import store
from agg.benchmark.records.results import Results
from agg.benchmark.report.console import print_error, print_note
from agg.benchmark.report.table import print_results
from agg.benchmark.sweep.resume import check_resumable
from agg.files import check_output


class Output(ABC):
    path: Path | None

    @abstractmethod
    def check(self, job: Job, rows: Sequence[PlannedRow], device: str) -> Results | None:
        """Refuse now what would fail later. Returns an earlier run that this one completes."""

    @abstractmethod
    def save(self, results: Results, first: bool) -> None:
        """After each row."""

    @abstractmethod
    def report(self, results: Results) -> bool:
        """Tell the user how it went. False asks for exit status 1, which a failed row gives in any case."""

    def conclude(self, results: Results) -> bool:
        return self.report(results) and all(row.status == "ok" for row in results.rows)

    def stopped(self) -> None:  # noqa: B027
        """Tell the user what is left of a sweep that saved some rows and then ended early."""


class Unsaved(Output):
    """For a run that is only reported."""

    path = None

    def check(self, job: Job, rows: Sequence[PlannedRow], device: str) -> None:
        pass

    def save(self, results: Results, first: bool) -> None:
        pass


@dataclass(frozen=True)
class ResultsFile(Output):
    path: Path
    overwrite: bool = False
    resume: bool = False

    def check(self, job: Job, rows: Sequence[PlannedRow], device: str) -> Results | None:
        check_output(self.path, self.overwrite or self.resume)
        if not self.resume or not os.path.exists(self.path):
            return None
        earlier = store.load(self.path)
        check_resumable(earlier, self.path, job, rows)
        return earlier

    def save(self, results: Results, first: bool) -> None:
        store.save(results, self.path, self.overwrite or not first)

    def report(self, results: Results) -> bool:
        print_results(results)
        print_note(f"Saved {self.path}")
        return True

    def stopped(self) -> None:
        print_note(f"Stopped. The rows that finished are in {self.path}. --resume with that --out runs the rest.")


class ReproducedRow(ResultsFile):
    """`agg repro` prints the row itself, beside the stored one."""

    def report(self, results: Results) -> bool:
        for row in results.rows:
            if row.error:
                print_error(f"Shape {row.shape}: {row.error}")
        return True

    def stopped(self) -> None:
        pass
