"""Running agg as its users do."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
AGG = [sys.executable, "-m", "agg"]
# Variables that give the cpu placement 8 SMs. Its own 132 take the interpreter a second per call, on any shape.
FEW_SMS = {"TESTS_INTERPRETED_SMS": "8"}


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


def run(command, cwd, timeout=300, **variables):
    return subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=user_environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def agg(*arguments, cwd, **variables):
    return run([*AGG, *arguments], cwd, **variables)


def wait_for(condition, what, timeout=180):
    """Returns the condition's first true value. The limit is generous: only a failure waits it out."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.02)
    return value
