"""What a worker knows of agg's launcher, where that started it."""

import ctypes
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

PID_VARIABLE, SCRATCH_VARIABLE = "AGG_LAUNCHER_PID", "AGG_SCRATCH"
SHAPE_FILE = "shape"
_PR_SET_PDEATHSIG = 1


def end_with_parent() -> None:
    """A child in a process group of its own would outlive a parent that is killed."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def has_launcher() -> bool:
    return PID_VARIABLE in os.environ


def clear_up_after_killed_launcher(patience_s: float = 0.0) -> bool:
    """Whether it has gone; its scratch folder then goes too. Its signal comes a moment before its end shows."""
    deadline_s = time.monotonic() + patience_s
    while has_launcher():
        if os.getppid() != int(os.environ[PID_VARIABLE]):
            shutil.rmtree(os.environ[SCRATCH_VARIABLE], ignore_errors=True)
            return True
        if time.monotonic() >= deadline_s:
            break
        time.sleep(0.02)
    return False


def tell_shape(shape: str) -> None:
    """The launcher alone can speak for a worker that is killed."""
    if has_launcher() and os.environ["LOCAL_RANK"] == "0":
        with suppress(OSError):
            Path(os.environ[SCRATCH_VARIABLE], SHAPE_FILE).write_text(shape)
