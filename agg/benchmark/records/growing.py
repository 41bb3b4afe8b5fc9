"""A results file that gains a row at a time, at the same cost for each, and is whole at every instant.

A hidden twin lags one row behind the file. It takes that row and the new one, and then the two trade places.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agg.benchmark.records import store
from agg.benchmark.records.results import Results
from agg.errors import AggError, BadInput
from agg.files import file_identity


class GrowingFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._identity: tuple[int, int] | None = None  # of the file as this left it
        self._lag: bytes | None = None  # what the twin lacks, if there is one

    def write(self, results: Results, overwrite: bool) -> None:
        """All of it. `overwrite` is about a file that this has not written."""
        store.save(results, self.path, overwrite or self._identity is not None)
        self._identity, self._lag = file_identity(self.path), None

    def add_last_row(self, results: Results) -> None:
        if file_identity(self.path) != self._identity:  # someone has moved or edited it
            return self.write(results, overwrite=True)
        row = store.dumps_further_row(results.rows[-1]).encode()
        target, twin, passing = Path(os.path.realpath(self.path)), *map(self._hidden, ("twin", "passing"))
        lag, self._lag = self._lag, None
        try:
            if lag is None or not twin.exists():
                twin.unlink(missing_ok=True)
                shutil.copyfile(target, twin)
                lag = b""
            _extend(twin, lag + row)
            passing.unlink(missing_ok=True)
            with suppress(OSError):  # without hard links, the next row copies the file again
                os.link(target, passing)
            twin.replace(target)
            with suppress(FileNotFoundError):
                passing.replace(twin)
        except OSError as error:
            raise AggError(f"Cannot write {self.path}: {error.strerror}. What it held before is kept.") from None
        self._identity, self._lag = file_identity(self.path), row

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other sweeps from the file. At its end the hidden files go, also those of a run that was killed."""
        lock = self._hidden("lock")
        with lock.open("ab") as held:
            try:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Its last holder may have removed it since it was opened here.
                taken = not os.path.samestat(os.fstat(held.fileno()), lock.stat())
            except OSError as error:  # or else this file system has no locks
                taken = isinstance(error, BlockingIOError | FileNotFoundError)
            if taken:
                raise BadInput(
                    f"Another sweep is writing {self.path}. Wait for it to end, or choose another --out."
                )
            try:
                yield
            finally:
                for kind in ("twin", "passing", "lock"):
                    with suppress(OSError):
                        self._hidden(kind).unlink()

    def _hidden(self, kind: str) -> Path:
        """The same by every path to the file, and short however long its name is."""
        target = Path(os.path.realpath(self.path))
        return target.with_name(f".agg-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}.{kind}")


def _extend(path: Path, rows: bytes) -> None:
    ending = store.AFTER_ROWS.encode()
    with path.open("r+b") as file:
        file.seek(-len(ending), os.SEEK_END)
        file.write(rows + ending)
        file.flush()
        os.fsync(file.fileno())
