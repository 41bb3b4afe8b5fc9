"""A long sweep in the background, to be interrupted."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from tests.benchmark.sweep.outcome import rows_in
from tests.commands import AGG, FEW_SMS, start, wait_for


def _process_file(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def _status(pid):
    """State, parent, process group and session."""
    return _process_file(pid, "stat").rpartition(b")")[2].split()[:4] or [b"Z", b"0", b"0", b"0"]


def is_running(pid):
    return _status(pid)[0] != b"Z"


class RunningSweep:
    def __init__(self, folder, *arguments, shapes=("16",) * 400, **how):
        self.out, self._log, self.workers = folder / "run.json", folder / "log", []
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        self._log.touch()
        command = [*AGG, "sweep", "--placement", "cpu", "--impls", "fused", "--iters", "1", *arguments]
        command += ["--shapes", ",".join(shapes), "--out", str(self.out)]
        self.launcher = start(command, folder, [self._log] * 2, TMPDIR=str(self.temporary), **FEW_SMS | how)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.launcher.kill()
        self.launcher.wait()
        for pid in filter(is_running, self.workers):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def said(self):
        return self._log.read_text()

    def wait_until(self, condition, what):
        assert wait_for(lambda: condition() or self.launcher.poll() is not None, what) and condition(), self.said()

    def wait_for_workers(self):
        self.wait_until(lambda: len(self._find_workers()) == 2, "the workers")
        self.workers = self._find_workers()

    def wait_for_rows(self, count):
        self.wait_for_workers()
        self.wait_until(lambda: f"[{count}/" in self.said(), f"row {count}")

    def signal_group(self, number):
        """As a terminal does."""
        os.killpg(self.launcher.pid, number)

    def finish(self):
        """The exit status, once no process of the run is left."""
        status = self.launcher.wait(120)
        wait_for(lambda: not any(map(is_running, self.workers)), "the workers to end", timeout=30)
        return status

    def saved_statuses(self):
        return {row["status"] for row in rows_in(self.out)}

    def _find_workers(self):
        """By rank, which is the order in which torchrun starts them."""
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        return sorted(
            pid for pid in pids if int(_status(pid)[1]) == self.launcher.pid and _status(pid)[3] == b"%d" % pid
        )
