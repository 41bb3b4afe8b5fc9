"""Running agg as its users do."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import NamedTemporaryFile

from tests.startup.forked import Forked, can_fork, start_server

ROOT = Path(__file__).resolve().parents[1]
AGG = [sys.executable, "-m", "agg"]
# Variables that give the cpu placement 8 SMs. Its own 132 take the interpreter a second per call, on any shape.
FEW_SMS = {"TESTS_INTERPRETED_SMS": "8"}
_ON_THE_CPU = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def torchrun(ranks):
    """On loopback, at a port of its own."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]


def user_environment(**variables):
    """Without the tests' own settings, and with this checkout's agg first."""
    dropped = ("AG_GEMM_", "TRITON_INTERPRET", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests" / "startup"), kept.get("PYTHONPATH")]))
    return kept | {"PYTHONPATH": path} | variables


def start(command, cwd, outputs, afresh=False, imports=(), **variables):
    """In a session of its own, with stdout and stderr added to the files `outputs`.

    Python is forked from a process that interprets kernels and sees no GPU. It imports `imports` once for all its
    ranks. `afresh` starts a new one instead, which takes seconds.
    """
    command, environment = [str(part) for part in command], user_environment(**variables)
    interprets = variables.get("TRITON_INTERPRET", os.environ["TRITON_INTERPRET"]) == "1"
    if interprets and can_fork(command) and not afresh:
        start_server(user_environment(TESTS_INTERPRETED_SMS="", **_ON_THE_CPU))
        return Forked(command, environment | _ON_THE_CPU, cwd, outputs, imports)
    with open(outputs[0], "a") as out, open(outputs[1], "a") as err:
        return subprocess.Popen(
            command,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )


def run(command, cwd, timeout=300, **how):
    with NamedTemporaryFile("r") as out, NamedTemporaryFile("r") as err:
        process = start(command, cwd, (out.name, err.name), **how)
        try:
            status = process.wait(timeout)
        finally:
            process.terminate()
        return subprocess.CompletedProcess(command, status, out.read(), err.read())


def agg(*arguments, cwd, **variables):
    return run([*AGG, *arguments], cwd, **variables)


def wait_for(condition, what, timeout=180):
    """Returns the condition's first true value. The limit is generous: only a failure waits it out."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.02)
    return value
