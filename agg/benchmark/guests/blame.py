"""Whose fault it was when workers end in mid-row, so that the next ones can run that row without it.

A hang or a crash leaves nobody to ask. So each rank notes every turn before it takes it, in the launcher's folder.
"""

import faulthandler
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from agg.benchmark.placements.launcher import SCRATCH_VARIABLE, has_launcher
from agg.benchmark.polling import polling
from agg.benchmark.report.console import print_error
from agg.errors import AggError

# Each such end costs a timeout and new workers.
MOST_ENDS = 3
_LOOK_S = 0.25
# For a guest that hangs with the GIL, which stops the thread that watches it.
_BACKSTOP_S = 3.0
_NOTE_BYTES = 4096


class Blame(NamedTuple):
    row_id: str
    impl: str
    reason: str  # with `impl` as its subject


class _Note(NamedTuple):
    turn: int
    row_id: str
    guest: str | None  # None for a turn of agg's own
    reason: str | None = None
    at_s: float = 0.0


def barred(blames: Sequence[Blame], row_id: str) -> dict[str, str]:
    """Why each guest that may not run in this row may not."""
    impls = [blame.impl for blame in blames]
    everywhere = {
        impl: f"{impl} was left out, since it had stopped the ranks in {MOST_ENDS} rows."
        for impl in impls
        if impls.count(impl) >= MOST_ENDS
    }
    return everywhere | {blame.impl: f"{blame.impl} {blame.reason}." for blame in blames if blame.row_id == row_id}


def find_blame(scratch: Path, death: str | None = None) -> Blame | None:
    """The guest of the rank that is furthest behind, for which the others wait. `death` is how a rank ended."""
    notes = []
    for path in scratch.glob("turn-*"):
        with suppress(OSError, ValueError):  # it is being written, or removed
            notes.append(_Note(*json.loads(path.read_bytes())))
    # What one rank raises makes its peers raise too.
    raised = min((note for note in notes if note.reason), key=lambda note: note.at_s, default=None)
    first = min(notes, key=lambda note: note.turn, default=None)
    if first is None or first.guest is None:
        return None
    reason = raised.reason if raised and raised.guest == first.guest else None
    if death:
        reason = f"crashed: {death[0].lower()}{death[1:].rstrip('.')}"
    return Blame(first.row_id, first.guest, reason or "hung, or left its rank unable to go on")


def launcher_will_retry() -> bool:
    """In a worker that is ending. The launcher then says what happened."""
    return has_launcher() and find_blame(Path(os.environ[SCRATCH_VARIABLE])) is not None


class Turns:
    """One rank's, in one row. Every rank takes the same turns in the same order."""

    def __init__(self, row_id: str, rank: int, timeout_s: float) -> None:
        self._path = Path(os.environ[SCRATCH_VARIABLE], f"turn-{rank}") if has_launcher() else None
        self._note, self._timeout_s = _Note(0, row_id, None), timeout_s
        self._watched_turn, self._waited_s = 0, 0.0

    @contextmanager
    def take(self, guest: str | None) -> Iterator[None]:
        """An exception leaves the note as it is."""
        self._write(self._note._replace(turn=self._note.turn + 1, guest=guest, reason=None))
        yield
        self._write(self._note._replace(turn=self._note.turn + 1, guest=None, reason=None))

    def explain(self, reason: str) -> None:
        if not self._note.reason:
            self._write(self._note._replace(reason=reason, at_s=time.monotonic()))

    def close(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)

    def _write(self, note: _Note) -> None:
        self._note = note
        if self._path:
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(json.dumps(note).encode().ljust(_NOTE_BYTES))

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Ends this process if a guest's turn outlasts the timeout, since its call cannot be interrupted."""
        self._arm_backstop()
        try:
            with polling(self._look, _LOOK_S):
                yield
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _arm_backstop(self) -> None:
        faulthandler.dump_traceback_later(self._timeout_s + _BACKSTOP_S, exit=True, file=2)

    def _look(self) -> None:
        """Counts its looks and not the clock, which also runs while this process is suspended."""
        self._arm_backstop()
        note = self._note
        self._waited_s = self._waited_s + _LOOK_S if note.turn == self._watched_turn else 0.0
        self._watched_turn = note.turn
        if note.guest and self._waited_s >= self._timeout_s:
            self.explain(f"did not finish within the timeout of {self._timeout_s:g} s")
            if not self._path:
                print_error(
                    f"Row {note.row_id}: {note.guest} {self._note.reason}. Leave it out, or raise --timeout."
                )
            os._exit(AggError.status)
