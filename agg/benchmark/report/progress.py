"""Progress on standard error: a bar on a terminal, and a line per row in a log."""

from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

from agg.benchmark.records.results import Row
from agg.benchmark.report.console import print_note, printable


class Bar:
    """Shows nothing unless standard error is a terminal."""

    def __init__(self, total: float, shown: bool, count: ProgressColumn) -> None:
        console = Console(stderr=True)
        self._logs = shown and not console.is_terminal
        self._bar = Progress(
            BarColumn(),
            count,
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not (shown and console.is_terminal),
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()


class SweepProgress(Bar):
    """A row goes by its id, which holds the operator and whatever else tells it from the others."""

    def __init__(self, rows: int, shown: bool) -> None:
        super().__init__(rows, shown, MofNCompleteColumn())
        self._rows, self._finished = rows, 0

    def announcer(self, row_id: str) -> Callable[[str], None]:
        name = printable(row_id)
        return lambda phase: self._bar.update(self._task, description=f"{name}: {phase}", refresh=True)

    def finish(self, row: Row) -> None:
        self._finished += 1
        self._bar.advance(self._task)
        if self._logs:
            print_note(f"[{self._finished}/{self._rows}] {row.id} {row.status}")


class SearchProgress(Bar):
    def __init__(self, shown: bool) -> None:
        super().__init__(1, shown, TaskProgressColumn())
        self._shown = shown

    def show(self, done: float, doing: str) -> None:
        """`done` is a share of the whole."""
        self._bar.update(self._task, completed=min(done, 1), description=doing)

    def note(self, text: str, only_in_a_log: bool = False) -> None:
        if self._logs if only_in_a_log else self._shown:
            print_note(text)
