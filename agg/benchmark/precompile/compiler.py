"""`python -m agg.benchmark.precompile.compiler` fills Triton's cache, for a GPU that need not be present.

It reads a pickled `Request` and prints a line of JSON per kernel. Each is compiled in a process of its own, so
a compiler that crashes or hangs costs only that one.
"""

import json
import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from agg.benchmark.measure.fused_trial import FusedTrial
from agg.benchmark.operators.ag_gemm import AgGemmTrial
from agg.benchmark.operators.registry import TRIALS
from agg.benchmark.placements.launcher import end_with_parent
from agg.benchmark.placements.solo import SoloFabric
from agg.benchmark.plan.resolve import PlannedRow
from agg.benchmark.precompile.compiling import Built, Kernel, Request
from agg.comm.bootstrap import Bootstrap
from agg.comm.nvshmem import find_bitcode
from agg.comm.topology import free_host_bytes
from agg.config.backends import SM90
from agg.config.device import DeviceLibrary
from agg.config.shape import Shape
from agg.errors import BadInput
from agg.kernels.triton_differences import hash_compiler

_MOST_S = 120
_BYTES_PER_COMPILER = 2**30


def aim_at(arch: int) -> None:
    """Have Triton compile for `arch` without asking a driver."""
    target = GPUTarget("cuda", arch, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)


def small_trial(kernel: Kernel) -> FusedTrial:
    """On the host, with the kernels of the real shape: sizes are never specialised."""
    problem, options, epilogue, transposed = kernel
    # Only sm90's sums over the ranks are unrolled, and only a long K ends `fast_accum`.
    world, real = problem.world if options.backend == SM90 else 2, problem.link
    shape = Shape(32 * world, 64, problem.shape.k if problem.is_fp8 else 64)
    # A kernel has the code of an emulated link only where that is rate-limited.
    link = replace(real, name="hbm", nodes=min(2, real.nodes))
    fabric = SoloFabric(Bootstrap.alone(1), world, link, torch.device("cpu"), problem.device)
    if link.nodes > 1 and problem.placement in ("gpus", "shared"):
        fabric.library = DeviceLibrary(find_bitcode(problem.device.arch), lambda module: None)
    row = PlannedRow("", shape, problem.dtype, None, None, link, options, {}, epilogue=epilogue)
    kind = TRIALS[problem.op]
    trial = kind(row, kind.open_workspace(row, fabric))
    if transposed:
        assert isinstance(trial, AgGemmTrial)
        trial.weight, trial.out = (matrix.T.contiguous().T for matrix in (trial.weight, trial.out))
    return trial


def _compile(kernel: Kernel, answer: Connection) -> None:
    end_with_parent()
    try:
        compiled = small_trial(kernel).fused_call(replace(kernel.options, split_tiles=0)).compile()
        answer.send(Built(compiled.metadata.shared, None))
    except Exception as error:
        answer.send(Built(None, str(error) or type(error).__name__))


def _compile_all(request: Request, last_start_s: float) -> Iterator[tuple[int, Built]]:
    context = multiprocessing.get_context("fork")
    most = max(1, min(len(os.sched_getaffinity(0)), free_host_bytes() // _BYTES_PER_COMPILER))
    waiting = list(enumerate(request.kernels))[::-1]
    running: dict[Connection, tuple[int, BaseProcess, float]] = {}
    while waiting or running:
        if time.monotonic() > last_start_s:
            waiting.clear()
        while waiting and len(running) < most:
            index, kernel = waiting.pop()
            reader, writer = context.Pipe(duplex=False)
            child = context.Process(target=_compile, args=(kernel, writer), daemon=True)
            child.start()
            writer.close()
            running[reader] = index, child, time.monotonic() + _MOST_S
        ready = wait(list(running), timeout=1)
        for reader, (index, process, deadline) in list(running.items()):
            if reader in ready or time.monotonic() > deadline:
                del running[reader]
                yield index, _collect(reader if reader in ready else None, process)


def _collect(reader: Connection | None, process: BaseProcess) -> Built:
    try:
        return reader.recv() if reader else Built(None, f"The compiler had not finished after {_MOST_S} s.")
    except EOFError:
        process.join()
        code = process.exitcode or 0
        return Built(
            None, f"The compiler crashed, with {signal.strsignal(-code) if code < 0 else f'status {code}'}."
        )
    finally:
        process.kill()
        process.join()


def _check_assembler(arch: int) -> None:
    """Triton would pass over a missing one that was asked for, or fail on every kernel."""
    for variable in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        if (path := os.environ.get(variable)) and not (os.path.isfile(path) and os.access(path, os.X_OK)):
            sys.exit(f"{variable} names {path}, and there is no such program. Correct it, or unset it.")
    try:
        get_ptxas(arch)
    except (RuntimeError, OSError) as error:
        sys.exit(f"The assembler ptxas does not run ({error}). Reinstall Triton, or set TRITON_PTXAS_PATH.")


def main() -> None:
    end_with_parent()
    request: Request = pickle.load(sys.stdin.buffer)
    last_start_s = time.monotonic() + request.start_within_s
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the compiler prints too
    torch.set_num_threads(1)  # a fork would wait for threads that only its parent has
    first = request.kernels[0]
    _check_assembler(first.problem.device.arch)
    aim_at(first.problem.device.arch)
    try:
        small_trial(first)  # imports the kernels once for all the children
    except BadInput as error:
        sys.exit(str(error))
    hash_compiler()
    for index, built in _compile_all(request, last_start_s):
        print(json.dumps([index, *built]), file=answers, flush=True)


if __name__ == "__main__":
    main()
