"""Compiling kernels in parallel, in other processes than this one, which may be interpreting or on a GPU."""

import json
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import NamedTuple

from agg.benchmark.placements.launch import same_imports
from agg.config.options import LaunchOptions
from agg.config.problem import Problem
from agg.errors import BadInput


class Kernel(NamedTuple):
    problem: Problem
    options: LaunchOptions
    epilogue: str | None = None
    transposed: bool = False  # whether ag-gemm's weight and product are, as in a weight's gradient


class Request(NamedTuple):
    kernels: Sequence[Kernel]  # all for one device
    start_within_s: float  # after which no further one is begun


class Built(NamedTuple):
    shared_bytes: int | None
    refusal: str | None


def compile_kernels(request: Request, go_on: Callable[[], bool]) -> Generator[tuple[int, Built], None, None]:
    """Each kernel's index and outcome as it comes, for as long as `go_on` says so."""
    environ = os.environ | same_imports() | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    with (
        # Holds what a compiler that is cut short leaves behind.
        tempfile.TemporaryDirectory(prefix="agg-", ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as given,
        tempfile.TemporaryFile() as log,
    ):
        pickle.dump(request, given)
        given.seek(0)
        with subprocess.Popen(
            [sys.executable, "-m", "agg.benchmark.precompile.compiler"],
            bufsize=0, stdin=given, stdout=subprocess.PIPE, stderr=log,
            env=environ | {"TMPDIR": scratch}, start_new_session=True,
        ) as compiler:  # fmt: skip
            assert compiler.stdout
            try:
                for _ in request.kernels:
                    while not select.select([compiler.stdout], [], [], 0.2)[0]:
                        if not go_on():
                            return
                    if not (line := compiler.stdout.readline()):
                        if compiler.wait() == 0:
                            return
                        log.seek(0)
                        said = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                        raise BadInput(f"Cannot compile. {said or 'The compiler was ended.'}")
                    index, *built = json.loads(line)
                    yield index, Built(*built)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(compiler.pid, signal.SIGKILL)
