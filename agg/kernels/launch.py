"""Launching a kernel many times with the same arguments, at little cost to the host."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any, NamedTuple

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from agg.errors import BadKernel
from agg.kernels.instructions import INTERPRETED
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
        addresses = [_address(argument) for argument in self._arguments]
        return lambda: run(*addresses)


def bind(kernel: Any, ctas: int, *arguments: object, **settings: Any) -> Launch:
    return KernelCall(kernel, ctas, *arguments, **settings).bind()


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


class _Base:
    """All that a descriptor needs of its tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype, self.data_ptr = tensor.dtype, tensor.data_ptr().__int__


def _address(argument: object) -> object:
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    if isinstance(argument, TensorDescriptor):
        return TensorDescriptor(_Base(argument.base), argument.shape, argument.strides, argument.block_shape)
    return argument
