"""Waking this launcher's own workers when they are stopped and so cannot obey a SIGTERM."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_GAP_S = 0.5


@contextmanager
def waking_stopped_children() -> Iterator[None]:
    """torchrun would wait half a minute, and then kill a worker without letting its kernels drain."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_GAP_S):
            for status in Path("/proc").glob("[0-9]*/status"):
                with suppress(OSError, KeyError):
                    _wake_if_told_to_end(status)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _wake_if_told_to_end(status: Path) -> None:
    lines = (line.partition(":") for line in status.read_text(errors="replace").splitlines())
    facts = {name: value.strip() for name, _, value in lines}
    told_to_end = int(facts["ShdPnd"], 16) & 1 << signal.SIGTERM - 1
    if int(facts["PPid"]) == os.getpid() and facts["State"].startswith("T") and told_to_end:
        os.kill(int(status.parent.name), signal.SIGCONT)
