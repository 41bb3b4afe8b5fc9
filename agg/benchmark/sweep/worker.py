"""The life of one torchrun worker: join, carry out its order, and leave without hanging however it went."""

import os
import pickle
import signal
import sys
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from agg.benchmark.guests.blame import launcher_will_retry
from agg.benchmark.placements.launch import STOP_SIGNALS
from agg.benchmark.placements.launcher import clear_up_after_killed_launcher, end_with_parent, has_launcher
from agg.benchmark.plan.job import Job
from agg.benchmark.report.console import print_error
from agg.benchmark.sweep.order import Driver, DriverLoader, Work
from agg.errors import AggError
from agg.files import file_identity

if TYPE_CHECKING:
    from agg.comm.bootstrap import Bootstrap
    from agg.comm.fabric import Fabric

# Its frames are never freed: PyTorch's symmetric memory would wait there for a kernel whose peers have left.
_UNWOUND: list[BaseException | None] = []


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def work(order: Work, load_driver: DriverLoader) -> int:
    """Returns the exit status, or ends the process itself when the ranks are out of step."""
    _end_with_torchrun()
    from agg.comm.bootstrap import Bootstrap, RefusedTogether  # imports torch, which takes seconds

    fabric: Fabric | None = None
    bootstrap: Bootstrap | None = None
    out = order.output.path
    earlier_output = out and file_identity(out)
    status = 1
    try:
        try:
            bootstrap = Bootstrap.from_torchrun(
                order.job.method.timeout_s, os.environ["TORCHELASTIC_RESTART_COUNT"]
            )
            bootstrap.require_same(order.collective_part(), "sweeps")
            fabric = _open_fabric(order.job, bootstrap)
            return _drive(order, load_driver(), fabric)
        finally:
            # Inside the outer try, so that a signal either is caught there or comes too late.
            _ignore_signals()
            _UNWOUND.append(sys.exception())
            if bootstrap and bootstrap.heartbeat:
                bootstrap.heartbeat.end()
    except RefusedTogether as refusal:
        status = refusal.status
        if bootstrap:
            if bootstrap.rank == 0:
                print_error(refusal)
            # torchrun stops every rank once one exits, which must not be before rank 0 has spoken.
            with suppress(AggError):
                bootstrap.barrier("stop")
    except AggError as error:
        status = error.status
        if not launcher_will_retry():
            print_error(error)
    except _Stopped as stop:
        status = 128 + stop.number
        # The user's own torchrun stops every rank when one dies, and names that one but not the shape.
        if bootstrap and bootstrap.shape and not has_launcher():
            with suppress(OSError):
                print_error(f"Shape {bootstrap.shape}: rank {bootstrap.rank} was stopped before it had finished.")
    except Exception:
        sys.excepthook(*sys.exc_info())
    if fabric and fabric.rank == 0 and out and file_identity(out) != earlier_output and not launcher_will_retry():
        with suppress(OSError):  # the terminal may be what has gone
            order.output.stopped()
    _leave(fabric, status)


def _open_fabric(job: Job, bootstrap: "Bootstrap") -> "Fabric":
    """Collective, and once per process. Triton chooses between compiling and interpreting on import."""
    os.environ["TRITON_INTERPRET"] = "1" if job.placement == "cpu" else "0"
    from agg.benchmark.placements.registry import OPENERS

    return OPENERS[job.placement](job, bootstrap)


def _drive(order: Work, drive: Driver, fabric: "Fabric") -> int:
    _unwind_on_signals()
    results = drive(order, fabric)
    fabric.close()
    good = True
    with fabric.bootstrap.together("report"):
        if fabric.rank == 0:
            good = order.output.conclude(results)
    return int(not good)


def _end_with_torchrun() -> None:
    """Until the sweep starts there is nothing to undo, so a signal ends even an import or a blocked call."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    end_with_parent()


def _unwind_on_signals() -> None:
    def stop(number: int, frame: FrameType | None) -> None:
        _ignore_signals()
        raise _Stopped(number)

    for number in STOP_SIGNALS:
        signal.signal(number, stop)


def _ignore_signals() -> None:
    # Not SIG_IGN, with which Python prints an error for a signal that has arrived but not been handled.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: None)


def _leave(fabric: "Fabric | None", status: int) -> NoReturn:
    """Skips the interpreter's shutdown, in which libraries make collective calls."""
    try:
        if fabric:
            fabric.abandon()
        clear_up_after_killed_launcher(patience_s=1)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    _end_with_torchrun()
    if clear_up_after_killed_launcher():  # before this process could ask to end with it
        sys.exit(128 + signal.SIGTERM)
    sys.exit(work(*pickle.loads(Path(sys.argv[1]).read_bytes())))
