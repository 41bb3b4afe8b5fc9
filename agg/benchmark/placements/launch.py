"""Starting torchrun's workers on this machine, and learning how they ended."""

import logging
import os
import signal
import socket
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from agg.benchmark.placements import launcher, mps
from agg.benchmark.plan.job import Job
from agg.benchmark.polling import polling
from agg.errors import AggError, BadInput

if TYPE_CHECKING:
    from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_LOOPBACK = "127.0.0.1"
# torchrun kills the ranks that outlive a failed one by 30 s. Its clock counts whole seconds.
_KILLS_AFTER_S = 29


def same_imports() -> dict[str, str]:
    """Variables with which a child imports what this process would, and not a namesake in the current folder."""
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}


def stopping_cleanly() -> AbstractContextManager[None]:
    """A signal unwinds the body, and ends the process with the usual status."""
    return _on_stop_signals(lambda number, frame: sys.exit(128 + number))


def run_workers(job: Job, module: str, arguments: Sequence[str], scratch: Path) -> int:
    """Run `python -m module` on every rank and return the exit status. `scratch` takes torchrun's files."""
    variables = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        **same_imports(),
        # The other signals keep the handlers that `_torchrun` gives them.
        "PET_SIGNALS_TO_HANDLE": "SIGTERM",
        # The compiler's files are then private too, and go with the run.
        "TMPDIR": str(scratch),
        launcher.SCRATCH_VARIABLE: str(scratch),
        launcher.PID_VARIABLE: str(os.getpid()),
    }
    with ExitStack() as stack:
        if job.placement == "shared":
            daemon = mps.Daemon()
            stack.callback(daemon.quit)
            variables[mps.FOLDER_VARIABLE] = str(daemon.folder)
        stack.enter_context(_environment(variables))
        flags = [f"--nproc-per-node={job.processes}", f"--rdzv-id={uuid.uuid4()}", f"--log-dir={scratch}"]
        try:
            return _torchrun([*flags, "--module", module, *arguments])
        except AggError as error:
            shape = note.read_text() if (note := scratch / launcher.SHAPE_FILE).exists() else ""
            raise AggError(f"Shape {shape}: {error}" if shape else str(error)) from None


@contextmanager
def _store_on_loopback() -> Iterator[list[str]]:
    """torchrun's flags for it. Its own store would listen on every interface; it shares one that has its port."""
    from torch.distributed import TCPStore

    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(_LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    yield [f"--master-addr={_LOOPBACK}", f"--master-port={port}"]
    del store


def _torchrun(arguments: list[str]) -> int:
    received: list[int] = []
    # An exception from a signal handler would abort torch's import, or be lost in it.
    with _on_stop_signals(lambda number, frame: received.append(number)):
        from torch.distributed.elastic.multiprocessing import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.run import parse_args, run

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:
            # The workers get SIGTERM, which unlike SIGINT ends a starting Python without a traceback.
            raise SignalException("stopped", sigval=signal.SIGTERM)

    # torchrun would log a page for each worker that exits with a status; the worker has said why.
    logging.disable(logging.ERROR)
    try:
        with _on_stop_signals(stop), _store_on_loopback() as rendezvous, waking_stopped_children():
            if not received:
                run(parse_args([*rendezvous, *arguments]))
    except SignalException as interrupt:
        received.append(interrupt.sigval)
    except ChildFailedError as error:
        return exit_status(own_exit_codes(error.failures))
    except Exception:
        if not received:  # torchrun's rendezvous wraps the handler's exception in its own
            raise
    finally:
        logging.disable(logging.NOTSET)
    return 128 + received[0] if received else 0


def own_exit_codes(failures: Mapping[int, "ProcessFailure"]) -> dict[int, int]:
    """Without the ranks that torchrun killed as its last resort against a hang."""
    deadline_s = min(failure.timestamp for failure in failures.values()) + _KILLS_AFTER_S
    return {
        rank: failure.exitcode
        for rank, failure in failures.items()
        if failure.exitcode != -signal.SIGKILL or failure.timestamp < deadline_s
    }


def exit_status(codes: Mapping[int, int]) -> int:
    """From the failed ranks' exit codes, first seen first. Raises for a rank that ended without saying why."""
    spoken = {code for code in codes.values() if code in (AggError.status, BadInput.status)}
    silent = {rank: code for rank, code in codes.items() if code not in spoken}
    # Once one rank has failed, torchrun sends the others SIGTERM.
    causes = {rank: code for rank, code in silent.items() if code not in (-signal.SIGTERM, 128 + signal.SIGTERM)}
    if spoken and not causes:
        return max(spoken)
    rank, code = next(iter((causes or silent).items()))
    names = {number: member.name for member in signal.Signals for number in (-member, 128 + member)}
    ending = f"was ended by {names[code]}" if code in names else f"exited with status {code}"
    raise AggError(f"Rank {rank} {ending}.")


@contextmanager
def _on_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    if before[signal.SIGHUP] == signal.SIG_IGN:  # under nohup
        del before[signal.SIGHUP]
    try:
        for number in before:
            signal.signal(number, handler)
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """torchrun's workers inherit this process's environment, and take no other."""
    before = dict(os.environ)
    # A cluster sets these for its own torchrun: its node count, its restarts, its interpreter.
    for name in before:
        if name.startswith("PET_") or name == "PYTHON_EXEC":
            del os.environ[name]
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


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
