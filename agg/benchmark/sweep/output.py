"""Where a sweep's rows go. Only the launcher and rank 0 use it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from agg.benchmark.plan.job import Job
from agg.benchmark.plan.resolve import PlannedRow
from agg.benchmark.records import store
from agg.benchmark.records.growing import GrowingFile
from agg.benchmark.records.results import Results, Row
from agg.benchmark.report.console import print_error, print_note
from agg.benchmark.report.table import print_results
from agg.benchmark.sweep.resume import resumable
from agg.files import check_output


class Output(ABC):
    path: Path | None

    def claimed(self) -> AbstractContextManager[None]:
        """Around all that a sweep does with it."""
        return nullcontext()

    def continuing(self) -> "Output":
        """For further workers of a sweep that has saved some rows."""
        return self

    @abstractmethod
    def check(self, jobs: Sequence[Job], rows: Sequence[PlannedRow], device: str) -> Results | None:
        """Refuse now what would fail later. Returns an earlier run that this one completes.

        `rows` are those of `jobs` that have been planned.
        """

    @abstractmethod
    def save(self, results: Results, whole: bool) -> None:
        """After each row. Unless `whole`, all but the last row are as they were saved."""

    @abstractmethod
    def report(self, results: Results) -> bool:
        """Tell the user how it went. False asks for exit status 1, as any failure does."""

    def conclude(self, results: Results | None) -> bool:
        """None means that further workers will go on with the sweep."""
        return results is None or (
            self.report(results) and all(row.status == "ok" and not row.faults for row in results.rows)
        )

    def stopped(self) -> None:  # noqa: B027
        """Tell the user what is left of a sweep that saved some rows and then ended early."""


class Unsaved(Output):
    """For a run that is only reported."""

    path = None

    def check(self, jobs: Sequence[Job], rows: Sequence[PlannedRow], device: str) -> None:
        pass

    def save(self, results: Results, whole: bool) -> None:
        pass


class ResultsFile(Output):
    path: Path

    def __init__(self, path: Path, overwrite: bool = False, resume: bool = False) -> None:
        self.path, self._file = path, GrowingFile(path)
        self._overwrite, self._resume = overwrite or resume, resume

    def claimed(self) -> AbstractContextManager[None]:
        check_output(self.path, overwrite=True)
        return self._file.claimed()

    def continuing(self) -> "ResultsFile":
        return type(self)(self.path, resume=True)

    def check(self, jobs: Sequence[Job], rows: Sequence[PlannedRow], device: str) -> Results | None:
        check_output(self.path, self._overwrite)
        if not self._resume or not os.path.exists(self.path):
            return None
        return resumable(store.load(self.path), self.path, jobs, rows)

    def save(self, results: Results, whole: bool) -> None:
        if whole:
            self._file.write(results, self._overwrite)
        else:
            self._file.add_last_row(results)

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
            for fault in filter(None, (row.error, *(row.faults or {}).values())):
                print_error(f"Shape {row.shape}: {fault}")
        return True

    def stopped(self) -> None:
        pass


class Ledger:
    """A sweep's rows so far, saved as they come. These workers answer for those with `own_ids`."""

    def __init__(self, results: Results, output: Output | None, own_ids: Set[str]) -> None:
        """Only rank 0 has an output."""
        self.output, self._own_ids, self._saved = output, own_ids, False
        kept = [row for row in results.rows if row.status == "ok" or row.id not in own_ids]
        self._results, self._by_id = results.model_copy(update={"rows": kept}), {row.id: row for row in kept}

    def passed(self) -> list[str]:
        return [row.id for row in self._results.rows if row.status == "ok" and row.id in self._own_ids]

    def row(self, row_id: str, default: Row) -> Row:
        return self._by_id.get(row_id, default)

    def add(self, row: Row) -> None:
        self._results.rows.append(row)
        self._by_id[row.id] = row
        self._save(whole=not self._saved)

    def in_order(self, ids: Sequence[str]) -> Results:
        """A resumed sweep adds its rows at the end, and puts them in their places once."""
        ordered = [row_id for row_id in ids if row_id in self._by_id]
        if ordered != list(self._by_id):
            self._results.rows[:] = map(self._by_id.__getitem__, ordered)
            self._save(whole=True)
        return self._results

    def _save(self, whole: bool) -> None:
        if self.output:
            self.output.save(self._results, whole)
        self._saved = True
