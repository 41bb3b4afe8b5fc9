"""Launching a kernel many times with the same arguments, at little cost to the host."""

import functools
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton

from agg.config.chunks import STEP_BYTES, STEP_ROWS
from agg.config.device import DeviceLibrary, DeviceSpec
from agg.config.triton_releases import knows_triton
from agg.errors import BadKernel
from agg.kernels.protocol.instructions import INTERPRETED
from agg.kernels.replay import Replay
from agg.kernels.triton_differences import FP_FUSION, SHARED_MEMORY, can_borrow, settle_key

OTHER_OPTIONS = ". Try other options."
_OTHER_BITCODE = ". That bitcode is too new for it. Install NVSHMEM 3.4.5, or a newer Triton."
_MOST_COPY_STAGES = 7
# The kernels in which this Triton cannot have the bulk copy. It would not remember a failure itself.
_WITHOUT_BULK_COPY: set[int] = set()

Launch = Callable[[], object]


def in_order(*launches: Launch) -> Launch:
    def each() -> None:
        for launch in launches:
            launch()

    return each


def words(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int32)


def row_vectors(matrix: torch.Tensor) -> int:
    return matrix.shape[1] * matrix.element_size() // 16


class Constants(NamedTuple):
    """A kernel's `CONST`: each value makes a binary of its own. A kernel reads only the fields that it needs."""

    tma: bool
    bulk_copy: bool
    copy_stages: int
    nvshmem: bool = False
    block_m: int = 0
    block_n: int = 0
    block_k: int = 0
    transposed: bool = False  # the weight is stored as K rows of N
    transposed_out: bool = False  # a gather's product is stored as N rows of M
    accumulation: int = 0  # one of the ways in fp8.py
    load_stages: int = 0  # of a reduce
    inbox: bool = False  # a reduce-scatter's partial sums land in one, and have no flags
    grain: int = 1  # chosen columns come in runs of this many, which tells the compiler their alignment
    level_rows: int = 0  # of a two-shot all-reduce
    top_k: int = 0
    warps: int = 0
    # Powers of two that cover a token's choices, a rank's experts, and all experts.
    choice_lanes: int = 0
    expert_lanes: int = 0
    list_lanes: int = 0
    matrices: int = 1  # of an expert, in one weight: 2 for its gate and up


def constants_for(spec: DeviceSpec, **fields: int) -> Constants:
    """The copy's buffers take over half an SM's shared memory, which keeps it to one CTA."""
    stages = min(_MOST_COPY_STAGES, spec.shared_bytes // (STEP_ROWS * STEP_BYTES) + 1)
    tma = spec.arch >= 90 and not INTERPRETED
    return Constants(tma=tma, bulk_copy=tma and knows_triton(), copy_stages=stages, **fields)  # type: ignore[arg-type]


def assembler(opt_level: int) -> dict[str, Any]:
    """The setting that takes `opt_level` to ptxas, after any flags of the user's own."""
    return {"ptx_options": f"{triton.knobs.nvidia.ptxas_options or ''} --opt-level {opt_level}".strip()}


def linked_to(library: DeviceLibrary | None) -> dict[str, Any]:
    if library is None:
        return {}
    stand_ins = Path(__file__).with_name("no_driver_calls.ll")
    return {"extern_libs": {"libnvshmem_device": library.path, "no_driver_calls": str(stand_ins)}}


class Unaligned:
    """A tensor that may start anywhere, such as a slice of scales."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def _map(convert: Callable[[Any], Any], argument: Any) -> Any:
    if not isinstance(argument, tuple):
        return convert(argument)
    return getattr(type(argument), "_make", tuple)(_map(convert, field) for field in argument)


def is_size(argument: Any) -> bool:
    """Whether it is an int32, of which every value has the same binary."""
    return type(argument) is int and abs(argument) < 2**31


def _stand_in(argument: Any) -> Any:
    """Triton specialises a group's fields on their values. Compiled with these, one binary serves all values."""
    if isinstance(argument, Unaligned):
        return SimpleNamespace(dtype=argument.tensor.dtype, data_ptr=lambda: 4)
    return 3 if is_size(argument) else argument


def _plain(argument: Any) -> Any:
    return argument.tensor if isinstance(argument, Unaligned) else argument


def _address(argument: Any) -> Any:
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument


def _interpret(kernel: Callable, arguments: tuple[object, ...], settings: dict[str, object]) -> object:
    return kernel(*arguments, **settings)


# CPython maps and unmaps memory at each call that crosses the end of a 16 KiB block of frames, which makes a kernel
# five times slower at some depths. A frame this large starts a block with room for all that it calls.
_interpret.__code__ = _interpret.__code__.replace(co_stacksize=2**15)


class KernelCall:
    """Arguments come in named groups, whose ints are run-time values. What is None is compiled out.
    `Constants` come last.

    Tensor descriptors stay outside the groups: Triton 3.6's launcher expands them only at the top level. Nor does
    its compiler take a None in a group within a group.
    """

    def __init__(
        self, kernel: Any, ctas: int, *arguments: object, library: DeviceLibrary | None = None, **settings: object
    ) -> None:
        self._library, settings = library, settings | linked_to(library)
        self.kernel, self.ctas, self.arguments, self.settings = kernel, ctas, arguments, settings | FP_FUSION

    def compile(self) -> Any:
        """Triton's compiled kernel, for the active target."""
        settle_key(self.kernel)
        constants = self.arguments[-1]
        if not (isinstance(constants, Constants) and constants.bulk_copy):
            return self._warm_up(self.arguments)
        if id(self.kernel) not in _WITHOUT_BULK_COPY:
            try:
                if _has_room_for_bulk_copy(compiled := self._warm_up(self.arguments), constants.copy_stages):
                    return compiled
            except BadKernel as error:
                if SHARED_MEMORY not in str(error.__cause__):
                    raise
            _WITHOUT_BULK_COPY.add(id(self.kernel))
            warnings.warn(
                f"Triton {triton.__version__} does not lay out shared memory as agg's bulk copy needs, so Triton's "
                "own copy runs, which is slower.",
                stacklevel=1,
            )
        return self._warm_up((*self.arguments[:-1], constants._replace(bulk_copy=False)))

    def _warm_up(self, given: tuple[object, ...]) -> Any:
        pairs = zip(self.kernel.params, given, strict=True)
        arguments = [one if parameter.is_constexpr else _map(_stand_in, one) for parameter, one in pairs]
        with _refusing():
            return self.kernel.warmup(*arguments, grid=(self.ctas,), **self.settings)

    def load(self) -> Callable[..., object]:
        """Compile and load it now. The result is Triton's launcher, which takes arguments like this call's."""
        if INTERPRETED:
            return lambda *arguments: _interpret(self.kernel[(self.ctas,)], arguments, self.settings)
        compiled = self.compile()
        with _refusing():
            run = compiled[(self.ctas, 1, 1)]
        if self._library:
            self._library.register(compiled.module)
        return run

    def bind(self) -> Launch:
        """On a GPU the launch keeps only addresses, so it holds no tensor alive."""
        arguments, run = _map(_plain, self.arguments), self.load()
        if INTERPRETED:
            return lambda: run(*arguments)
        addresses = _map(_address, arguments)
        return Replay(lambda stream: run(*addresses, stream=stream))


def bind(kernel: Any, ctas: int, *arguments: object, **settings: Any) -> Launch:
    return KernelCall(kernel, ctas, *arguments, **settings).bind()


@functools.cache
def _has_room_for_bulk_copy(compiled: Any, copy_stages: int) -> bool:
    """It borrows the buffers of Triton's own copy."""
    return can_borrow(compiled, (copy_stages - 1) * STEP_ROWS * STEP_BYTES)


@contextmanager
def _refusing() -> Iterator[None]:
    """Triton fails with many kinds of exception, and prints the whole kernel when the assembler does."""
    quiet = redirect_stdout(io.StringIO()) if not triton.knobs.nvidia.dump_ptxas_log else nullcontext()
    with as_bad_kernel(Exception), quiet:
        yield


@contextmanager
def as_bad_kernel(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        lines = [line.strip() for line in str(cause).partition("Repro command")[0].splitlines() if line.strip()]
        reason = (lines[-1] if lines else type(error).__name__).rstrip(".")
        remedy = _OTHER_BITCODE if reason.startswith("Failed to parse library") else OTHER_OPTIONS
        raise BadKernel(f"Triton {triton.__version__} could not build the kernel: {reason}{remedy}") from error
