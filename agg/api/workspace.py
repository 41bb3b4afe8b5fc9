"""The memory and the peers that the operators need, over the user's own process group."""

import itertools
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn, Self

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_group

from agg.config.names import MAX_WORLD, check_timeout
from agg.errors import BadInput

if TYPE_CHECKING:
    from agg.api.open_workspace import OpenWorkspace

_DTYPES = (torch.bfloat16, torch.float16, torch.float8_e4m3fn)
# By handle, since a custom operator takes no objects. A workspace stays here until it is closed: freeing it is
# collective, and so no task for the garbage collector.
_OPEN: dict[int, "OpenWorkspace"] = {}
_HANDLES = itertools.count()


class Workspace:
    """Serves calls with up to `max_rows` rows over all ranks, in which the rows that travel are `k` or `n` wide.

    Making and closing it are collective over `group`, by default the whole world. It serves one call at a time.
    `device` is by default the current GPU, or without one the CPU, where the kernels are interpreted. `timeout`
    bounds each wait on a peer, in seconds.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        max_rows: int,
        k: int,
        n: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
        timeout: float = 60.0,
    ) -> None:
        if not dist.is_initialized():
            raise BadInput("There is no process group. Call torch.distributed.init_process_group first.")
        self.world_size, self.rank = dist.get_world_size(group), dist.get_rank(group)
        self.max_rows, self.k, self.n, self.dtype = max_rows, k, k if n is None else n, dtype
        self.device = _chosen_device(device)
        self._check_arguments(timeout)
        with torch.device("cpu"):  # whatever the default device, tensors that name none are for the host
            opened = _import_open_workspace(self.device).open(
                group or _get_default_group(), self.device, timeout, max_rows=max_rows, k=k, n=self.n, dtype=dtype
            )
        self._arch, self._handle = opened.buffers.fabric.spec.arch, next(_HANDLES)
        _OPEN[self._handle] = opened

    def _check_arguments(self, timeout: float) -> None:
        if not 1 <= self.world_size <= MAX_WORLD:
            raise BadInput(f"This rank is not in the group, or it has over {MAX_WORLD} ranks. Use another group.")
        if self.dtype not in _DTYPES:
            raise BadInput(f"dtype cannot be {self.dtype}. Use one of {', '.join(map(str, _DTYPES))}.")
        if type(self.max_rows) is not int or not self.world_size <= self.max_rows <= 2**30:
            raise BadInput(
                f"max_rows cannot be {self.max_rows!r}. Use {self.world_size} to {2**30}, over all ranks."
            )
        for name, width, unit in (("k", self.k, 16 // self.dtype.itemsize), ("n", self.n, 8)):
            if type(width) is not int or not 0 < width <= 2**30 or width % unit:
                raise BadInput(f"{name} cannot be {width!r}. Use a multiple of {unit}, which makes 16-byte rows.")
        check_timeout(timeout)

    def check(self) -> None:
        """Wait for the calls on the current stream, and raise if a wait has expired or the ranks differ."""
        by_handle(self._handle).check()

    def close(self) -> None:
        """Collective. Also raises what `check` would."""
        if opened := _OPEN.pop(self._handle, None):
            opened.close()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy of a model shares the workspace."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A workspace is tied to its processes and cannot be pickled. Save the state_dict().")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        # After an error the ranks may be out of step, and a collective call could hang.
        if error is None:
            self.close()


def check_is_workspace(given: object) -> None:
    if not isinstance(given, Workspace):
        raise BadInput(f"workspace is a {type(given).__name__}. Pass an agg.Workspace.")


def by_handle(handle: int) -> "OpenWorkspace":
    if handle not in _OPEN:
        raise BadInput("The workspace is closed. Make a new one.")
    return _OPEN[handle]


def _chosen_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise BadInput(f"device cannot be {device!r}. Use cpu or cuda.") from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda" or not torch.cuda.is_available():
        raise BadInput(f"device cannot be {device} here. Use cpu, or cuda where torch finds a GPU.")
    if chosen.index not in (None, current := torch.cuda.current_device()):
        raise BadInput(f"device is {chosen}, and the current GPU is {current}. Call torch.cuda.set_device first.")
    return torch.device("cuda", current)


def _import_open_workspace(device: torch.device) -> type["OpenWorkspace"]:
    """Triton chooses between compiling and interpreting as a kernel is defined. The user's own are left alone."""
    import triton

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = device.type == "cpu"
        from agg.api.open_workspace import OpenWorkspace
        from agg.kernels.protocol.instructions import INTERPRETED
    if (device.type == "cpu") != INTERPRETED:
        raise BadInput(f"This process has used agg on another kind of device than {device}. Use one kind in each.")
    return OpenWorkspace
