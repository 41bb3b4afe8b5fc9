"""Starting torchrun's workers on this machine, and learning how they ended."""

import logging
import os
import signal
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from agg.errors import AggError
from agg.fabric import mps
from agg.plan.job import Job


def run_workers(job: Job, module: str, arguments: Sequence[str], scratch: Path) -> int:
    """Run `python -m module` on every rank and return the exit status. `scratch` takes torchrun's files."""
    variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    with ExitStack() as stack:
        if job.placement == "shared":
            daemon = mps.Daemon()
            stack.callback(daemon.quit)
            variables[mps.FOLDER_VARIABLE] = str(daemon.folder)
        stack.enter_context(_environment(variables))
        return _torchrun(
            [
                f"--nproc-per-node={job.processes}",
                "--rdzv-backend=c10d",
                "--rdzv-endpoint=127.0.0.1:0",
                f"--rdzv-id={uuid.uuid4()}",
                "--local-addr=127.0.0.1",
                f"--log-dir={scratch}",
                "--module",
                module,
                *arguments,
            ]
        )


def _torchrun(arguments: list[str]) -> int:
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    # torchrun would log a page for each worker that exits with a status; the worker has said why.
    logging.disable(logging.ERROR)
    try:
        run(parse_args(arguments))
    except SignalException as interrupt:
        return 128 + interrupt.sigval
    except ChildFailedError as error:
        for rank, failure in sorted(error.failures.items(), key=lambda item: item[1].timestamp):
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                raise AggError(f"Rank {rank} was ended by {failure.signal_name()}.") from None
        return 2 if any(failure.exitcode == 2 for failure in error.failures.values()) else 1
    finally:
        logging.disable(logging.NOTSET)
    return 0


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """torchrun's workers inherit this process's environment, and take no other."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
