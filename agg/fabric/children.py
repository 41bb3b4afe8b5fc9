"""Waking this launcher's own workers when they are stopped and so cannot obey a SIGTERM."""

import os
import signal
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from agg.polling import polling

_GAP_S = 0.5


def waking_stopped_children() -> AbstractContextManager[None]:
    """torchrun would wait half a minute, and then kill a worker without letting its kernels drain."""

    def look() -> None:
        for status in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError, KeyError):
                _wake_if_told_to_end(status)

    return polling(look, _GAP_S)


def _wake_if_told_to_end(status: Path) -> None:
    lines = (line.partition(":") for line in status.read_text(errors="replace").splitlines())
    facts = {name: value.strip() for name, _, value in lines}
    told_to_end = int(facts["ShdPnd"], 16) & 1 << signal.SIGTERM - 1
    if int(facts["PPid"]) == os.getpid() and facts["State"].startswith("T") and told_to_end:
        os.kill(int(status.parent.name), signal.SIGCONT)
