"""Progress on standard error: a bar on a terminal, and a line per row in a log."""

from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from agg.plan.shapes import Shape
from agg.records.results import Row
from agg.report.console import print_note


class SweepProgress:
    def __init__(self, rows: int, shown: bool) -> None:
        console = Console(stderr=True)
        self._rows, self._finished = rows, 0
        self._logs = shown and not console.is_terminal
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not (shown and console.is_terminal),
        )
        self._task = self._bar.add_task("", total=rows)

    def __enter__(self) -> "SweepProgress":
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def announcer(self, shape: Shape) -> Callable[[str], None]:
        return lambda phase: self._bar.update(self._task, description=f"{shape}: {phase}", refresh=True)

    def finish(self, row: Row) -> None:
        self._finished += 1
        self._bar.advance(self._task)
        if self._logs:
            print_note(f"[{self._finished}/{self._rows}] {row.shape} {row.status}")
