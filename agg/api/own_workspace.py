"""`agg.Workspace`: one that the user makes, of a fixed size."""

from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _get_default_group
from torch.distributed.tensor import DTensor

from agg.api import functions
from agg.api.workspace import (
    KERNEL_DTYPES,
    BaseWorkspace,
    by_handle,
    check_max_rows,
    chosen_device,
    group_of,
    import_open_workspace,
)
from agg.comm.process_group import join_group, meet_group
from agg.config.names import check_timeout
from agg.config.options import KernelOptions
from agg.errors import BadInput

_TIMEOUT_S = 60.0
_LEAST_SMS = 2  # one communicates, and one computes


class Workspace(BaseWorkspace):
    """Serves calls with up to `max_rows` rows over all ranks, in which the rows that travel are `k` or `n` wide.

    Making and closing it are collective over `group`, a process group or a mesh of one dimension, and by default
    the whole world. It serves one call at a time. `device` is by default the current GPU, or without one the CPU,
    where the kernels are interpreted. `timeout` bounds each wait on a peer, in seconds. With `max_sms` a
    call leaves the GPU's other SMs to other streams.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | DeviceMesh | None = None,
        *,
        max_rows: int,
        k: int,
        n: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
        timeout: float = _TIMEOUT_S,
        max_sms: int | None = None,
    ) -> None:
        self._mesh = group if isinstance(group, DeviceMesh) else None
        group = group_of(group) if isinstance(group, DeviceMesh) else group
        super().__init__(group)
        self.max_rows, self.k, self.n, self.dtype = max_rows, k, k if n is None else n, dtype
        self.max_sms = max_sms
        group = group or _get_default_group()
        bootstrap = meet_group(group, _TIMEOUT_S)
        with bootstrap.together("check its workspace's arguments"):
            check_timeout(timeout)
            bootstrap.timeout_s = timeout
            self._check_arguments()
            self.device = chosen_device(device)
            kind = import_open_workspace(self.device)
        sizes = {"max_rows": max_rows, "k": k, "n": self.n, "dtype": str(dtype), "max_sms": max_sms}
        with torch.device("cpu"):  # whatever the default device, tensors that name none are for the host
            fabric = join_group(group, bootstrap, self.device, sizes)
            fabric = fabric.with_sms(max_sms) if max_sms else fabric
            self._register(kind.open(fabric, self._group_name, max_rows=max_rows, k=k, n=self.n, dtype=dtype))

    def _check_arguments(self) -> None:
        if self.dtype not in KERNEL_DTYPES:
            raise BadInput(f"dtype cannot be {self.dtype}. Use one of {', '.join(map(str, KERNEL_DTYPES))}.")
        check_max_rows(self.max_rows, self.world_size)
        for name, width, unit in (("k", self.k, 16 // self.dtype.itemsize), ("n", self.n, 8)):
            if type(width) is not int or not 0 < width <= 2**30 or width % unit:
                raise BadInput(f"{name} cannot be {width!r}. Use a multiple of {unit}, which makes 16-byte rows.")
        if self.max_sms is not None and (type(self.max_sms) is not int or self.max_sms < _LEAST_SMS):
            raise BadInput(f"max_sms cannot be {self.max_sms!r}. Use a whole number from {_LEAST_SMS} up, or None.")

    def warm_up(
        self, weights: Iterable[Tensor] | Callable[[], object], *, options: KernelOptions | None = None
    ) -> None:
        """After this, no number of tokens compiles a kernel or makes the hosts meet. Collective.

        `weights` are this rank's, each for every function that can take it, with `options`. In their place may be a
        function of no arguments. It is run twice, and calls like those that it makes here are prepared.
        """
        opened = by_handle(self._handle)
        with opened.fabric.bootstrap.together("check what it is to warm up"):
            if options is not None and not isinstance(options, KernelOptions):
                raise BadInput(f"options is a {type(options).__name__}. Pass an agg.KernelOptions.")
            if callable(weights) and options is not None:
                raise BadInput("options are for a list of weights. Give them to the calls that the function makes.")
            own = [] if callable(weights) else [self._own_weight(weight) for weight in _listed(weights)]
        if callable(weights):
            opened.warm_up.like(weights)
            return
        for function, weight in opened.warm_up.for_weights(map(opened.readable, own), options or KernelOptions()):
            self._call_once(function, weight, options)

    def _call_once(self, function: str, weight: Tensor, options: KernelOptions | None) -> None:
        """A function checks a weight on its first call, when none of its code is in the CPU's caches either."""
        a = weight.new_zeros(1 if function == "all_gather_matmul" else self.world_size, weight.shape[1])
        scales = ("scale_a", "scale_weight") if self.dtype.itemsize == 1 else ()
        ones = {name: torch.ones(1, dtype=torch.float32, device=self.device) for name in scales}
        getattr(functions, function)(a, weight, self, options=options, **ones)

    def _own_weight(self, weight: object) -> Tensor:
        if not isinstance(weight, Tensor):
            raise BadInput(f"A weight is a {type(weight).__name__}. Pass a list of Tensors.")
        own = (weight.to_local() if isinstance(weight, DTensor) else weight).detach()
        if own.dim() != 2 or not {self.k, self.n} & set(own.shape):
            raise BadInput(
                f"A weight has shape {tuple(own.shape)}. Pass matrices with this workspace's k = {self.k} or "
                f"n = {self.n} rows or columns."
            )
        if (own.dtype, own.device) != (self.dtype, self.device):
            raise BadInput(f"A weight is {own.dtype} on {own.device}. Use {self.dtype} on {self.device}.")
        return own

    def check(self) -> None:
        """Wait for the calls on the current stream, and raise if a wait has expired or the ranks differ."""
        by_handle(self._handle).check()

    def close(self) -> None:
        """Collective. Also raises what `check` would."""
        if opened := self._unregister():
            opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        # After an error the ranks may be out of step, and a collective call could hang.
        if error is None:
            self.close()


def _listed(weights: object) -> list[object]:
    listed = list(weights) if isinstance(weights, Iterable) and not isinstance(weights, Tensor) else [weights]
    if not listed:
        raise BadInput("There are no weights to warm up. Pass a list of them.")
    return listed
