"""Launching a kernel many times with the same arguments, at little cost to the host."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any, NamedTuple

import torch
import triton

from agg.errors import BadKernel
from agg.kernels.instructions import INTERPRETED
from agg.kernels.replay import Replay
from agg.plan.chunks import STEP_BYTES, STEP_ROWS
from agg.plan.device import DeviceSpec

# Triton 3.9 warns on every launch that leaves this to its default.
FP_FUSION = {"enable_fp_fusion": True}
_MOST_COPY_STAGES = 7

Launch = Callable[[], object]


def words(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int32)


def row_vectors(matrix: torch.Tensor) -> int:
    return matrix.shape[1] * matrix.element_size() // 16


def copy_constants(spec: DeviceSpec) -> tuple[bool, int]:
    """TMA and COPY_STAGES. The copy's buffers take over half an SM's shared memory, which keeps it to one CTA."""
    stages = min(_MOST_COPY_STAGES, spec.shared_bytes // (STEP_ROWS * STEP_BYTES) + 1)
    return spec.arch >= 90 and not INTERPRETED, stages


def assembler(opt_level: int) -> dict[str, Any]:
    """The setting that takes `opt_level` to ptxas, after any flags of the user's own."""
    return {"ptx_options": f"{triton.knobs.nvidia.ptxas_options or ''} --opt-level {opt_level}".strip()}


class DeviceLibrary(NamedTuple):
    """Bitcode that a kernel links to, and what must be done with the kernel's module before it runs."""

    path: str
    register: Callable[[int], None]


def linked_to(library: DeviceLibrary | None) -> dict[str, Any]:
    return {"extern_libs": {"libnvshmem_device": library.path}} if library else {}


class KernelCall:
    def __init__(
        self, kernel: Any, ctas: int, *arguments: object, library: DeviceLibrary | None = None, **settings: object
    ) -> None:
        self._library, settings = library, settings | linked_to(library)
        self._kernel, self._ctas, self._arguments, self._settings = kernel, ctas, arguments, settings | FP_FUSION

    def compile(self) -> Any:
        """Triton's compiled kernel, for the active target."""
        settle_key(self._kernel)
        with _refusing():
            return self._kernel.warmup(*self._arguments, grid=(self._ctas,), **self._settings)

    def bind(self) -> Launch:
        """Compile and load it now. On a GPU the launch keeps only addresses, so it holds no tensor alive."""
        if INTERPRETED:
            return lambda: self._kernel[(self._ctas,)](*self._arguments, **self._settings)
        compiled = self.compile()
        with _refusing():
            run = compiled[(self._ctas, 1, 1)]
        if self._library:
            self._library.register(compiled.module)
        addresses = [one.data_ptr() if isinstance(one, torch.Tensor) else one for one in self._arguments]
        return Replay(lambda stream: run(*addresses, stream=stream))


def bind(kernel: Any, ctas: int, *arguments: object, **settings: Any) -> Launch:
    return KernelCall(kernel, ctas, *arguments, **settings).bind()


def settle_key(function: Any) -> object:
    """Hash its callees first. Triton 3.6's cache key otherwise depends on which kernels it has seen before."""
    for name in () if function.hash else function.fn.__code__.co_names:
        if isinstance(callee := function.fn.__globals__.get(name), triton.JITFunction):
            settle_key(callee)
    return function.cache_key


@contextmanager
def _refusing() -> Iterator[None]:
    """Triton fails with many kinds of exception, and prints the whole kernel when the assembler does."""
    try:
        with redirect_stdout(io.StringIO()) if not triton.knobs.nvidia.dump_ptxas_log else nullcontext():
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        lines = [line.strip() for line in str(cause).partition("Repro command")[0].splitlines() if line.strip()]
        reason = (lines[-1] if lines else type(error).__name__).rstrip(".")
        raise BadKernel(
            f"Triton {triton.__version__} could not build the kernel: {reason}. Try other options."
        ) from error
