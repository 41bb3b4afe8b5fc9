"""The life of one torchrun worker: join, sweep, and leave without hanging however it went."""

import ctypes
import os
import pickle
import signal
import sys
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from agg.errors import AggError
from agg.fabric.control import Control, RefusedTogether
from agg.fabric.placements import open_fabric
from agg.files import check_output
from agg.report.console import print_error, print_note
from agg.report.table import print_results
from agg.sweep.order import Order

if TYPE_CHECKING:
    from agg.fabric.base import Fabric

_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_PR_SET_PDEATHSIG = 1


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def work(order: Order) -> int:
    """Returns the exit status, or ends the process itself when the ranks are out of step."""
    fabric: Fabric | None = None
    control: Control | None = None
    try:
        _stop_on_signals()
        control = Control.from_torchrun(order.job.method.timeout_s, os.environ["TORCHELASTIC_RESTART_COUNT"])
        control.require_same(order.collective_part(), "sweeps")
        with control.together("check the output"):
            if control.rank == 0:
                check_output(order.out, order.overwrite)
        fabric = open_fabric(order.job, control)
        return _sweep(order, fabric)
    except RefusedTogether as refusal:
        if control:
            if control.rank == 0:
                print_error(refusal)
            # torchrun stops every rank once one exits, which must not be before rank 0 has spoken.
            with suppress(AggError, _Stopped):
                control.barrier("stop")
        _leave(fabric, refusal.status)
    except AggError as error:
        print_error(error)
        _leave(fabric, error.status)
    except _Stopped as stop:
        if control and control.rank == 0 and fabric and order.print_table and order.out.exists():
            print_note(f"Stopped. The rows that finished are in {order.out}.")
        _leave(fabric, 128 + stop.number)
    except Exception:
        sys.excepthook(*sys.exc_info())
        _leave(fabric, 1)


def _sweep(order: Order, fabric: "Fabric") -> int:
    from agg.sweep.driver import run_sweep  # imports the kernels, so only once the fabric is open

    results = run_sweep(order, fabric)
    fabric.close()
    if fabric.rank == 0 and order.print_table:
        print_results(results)
        print_note(f"Saved {order.out}")
    elif fabric.rank == 0:
        for row in results.rows:
            if row.error:
                print_error(f"Shape {row.shape}: {row.error}")
    fabric.control.barrier("report")
    _ignore_signals()
    return int(fabric.rank == 0 and any(row.status != "ok" for row in results.rows))


def _stop_on_signals() -> None:
    def stop(number: int, frame: FrameType | None) -> None:
        _ignore_signals()
        raise _Stopped(number)

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    # Workers are in process groups of their own, and would outlive a torchrun that is killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _ignore_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _leave(fabric: "Fabric | None", status: int) -> NoReturn:
    """Skips the interpreter's shutdown, in which libraries make collective calls."""
    try:
        _ignore_signals()
        if fabric:
            fabric.abandon()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    sys.exit(work(pickle.loads(Path(sys.argv[1]).read_bytes())))
