"""An open workspace: what the public operators do with real tensors. Importing it defines the kernels."""

import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from agg.api.operands import as_rows, as_scales, flat, fresh, output_width
from agg.comm.bootstrap import GivenUp
from agg.comm.driver import bind_thread
from agg.comm.ledger import Ledger
from agg.comm.out_of_memory import sharing_lack_of_memory
from agg.comm.process_group import join_group, leave_group
from agg.config.options import KernelOptions
from agg.errors import AggError, BadInput, OutOfStep, PeerTimeout
from agg.kernels.launch import Launch
from agg.ops.ag_gemm.launch import prepare_all_gather_gemm
from agg.ops.gather.launch import prepare_gather
from agg.ops.gemm_rs.launch import prepare_gemm_reduce_scatter
from agg.ops.workspace import Workspace as Buffers

# As the ledger knows the calls.
_REFUSED, _GATHER_MATMUL, _MATMUL_SCATTER, _GATHER = range(4)
_NAMES = (
    "a call that it refused",
    "all_gather_matmul",
    "matmul_reduce_scatter",
    "the gather for a weight's gradient",
)


class _Prepared(NamedTuple):
    launch: Launch
    out: Tensor
    entry: tuple[Any, ...]  # for the ledger
    held: object  # copies of operands: the launch has only their addresses


class OpenWorkspace:
    def __init__(self, buffers: Buffers) -> None:
        self.buffers, self._fabric = buffers, buffers.fabric
        self._ledger = Ledger(self._fabric.bootstrap)
        self._on_gpu = self._fabric.device.type == "cuda"
        self._fault: AggError | None = None  # that has put the ranks out of step for good

    @classmethod
    def open(
        cls,
        group: dist.ProcessGroup,
        device: torch.device,
        timeout_s: float,
        *,
        max_rows: int,
        k: int,
        n: int,
        dtype: torch.dtype,
    ) -> "OpenWorkspace":
        fabric = join_group(group, device, timeout_s, {"max_rows": max_rows, "k": k, "n": n, "dtype": str(dtype)})
        try:
            with sharing_lack_of_memory(fabric.bootstrap):
                return cls(Buffers(fabric, max_rows, k, dtype, n))
        except GivenUp as reason:
            leave_group(fabric)
            raise torch.OutOfMemoryError(
                f"{reason} The workspace needs {max_rows} rows of {max(k, n)}. Lower max_rows."
            ) from None

    def check(self) -> None:
        self._raise_fault()
        self._fabric.synchronize()

    def close(self) -> None:
        self._raise_fault()
        self.buffers.close()
        leave_group(self._fabric)

    def gather_matmul(
        self,
        a_shard: Tensor,
        weight: Tensor,
        options: KernelOptions,
        scale_a: Tensor | None = None,
        scale_weight: Tensor | None = None,
    ) -> Tensor:
        def prepare() -> _Prepared:
            shard, shape = as_rows("a_shard", a_shard), a_shard.shape
            n, scales = output_width(weight, shape[-1]), as_scales(a_shard, weight, scale_a, scale_weight)
            out = fresh((self._fabric.world * shape[0], *shape[1:-1], n), self.buffers.out_dtype, self._on_gpu)
            launch = prepare_all_gather_gemm(shard, weight, flat(out), self.buffers, options, scales)
            return _Prepared(launch, out, (_GATHER_MATMUL, shape, n), (shard, scales))

        return self._run(prepare)

    def matmul_scatter(self, a: Tensor, weight: Tensor, options: KernelOptions) -> Tensor:
        def prepare() -> _Prepared:
            rows, shape, world = as_rows("a", a), a.shape, self._fabric.world
            if shape[0] % world:
                raise BadInput(f"a has shape {tuple(shape)}. Its first dimension must divide among {world} ranks.")
            n = output_width(weight, shape[-1])
            out = fresh((shape[0] // world, *shape[1:-1], n), self.buffers.out_dtype, self._on_gpu)
            launch = prepare_gemm_reduce_scatter(rows, weight, flat(out), self.buffers, options)
            # Here the ranks' tiles must be alike too.
            return _Prepared(launch, out, (_MATMUL_SCATTER, shape, n, _digest(options)), rows)

        return self._run(prepare)

    def gather(self, shard: Tensor) -> Tensor:
        """As `gathered`."""

        def prepare() -> _Prepared:
            rows = as_rows("shard", shard)
            return _Prepared(prepare_gather(rows, self.buffers), shard, (_GATHER, shard.shape), rows)

        self._run(prepare)
        return self.gathered(shard)

    def gathered(self, shard: Tensor) -> Tensor:
        """All ranks' rows as the latest call gathered them, in the workspace's own memory: valid until the next.

        If a wait has expired, one of them is NaN, which spoils every sum over the rows.
        """
        rows = self.buffers.gathered(self._fabric.world * shard.shape[:-1].numel(), shard.shape[-1])
        rows[0].masked_fill_(self._fabric.abort_flag.is_raised(), torch.nan)
        return rows

    def count_refusal(self) -> None:
        """A call that did not launch still counts, or this rank's next call would pair with its peers' last."""
        self._enter((_REFUSED,))

    def _run(self, prepare: Callable[[], _Prepared]) -> Tensor:
        self._raise_fault()
        try:
            if self._on_gpu:
                bind_thread(self._fabric.device)
            prepared = prepare()
        except BaseException as error:
            self.count_refusal()
            if isinstance(error, PeerTimeout):
                self._fault = error
            raise
        self._enter(prepared.entry)
        self._raise_fault()
        prepared.launch()
        return prepared.out

    def _enter(self, entry: tuple[Any, ...]) -> None:
        if (peer := self._ledger.enter(entry)) is not None and not self._fault:
            call = _NAMES[entry[0]] + (f" of shape {tuple(entry[1])}" if entry[1:] else "")
            self._fault = OutOfStep(
                f"Ranks {self._fabric.rank} and {peer} differ in their calls by number {self._ledger.calls}, which "
                f"here is {call}. Make the same calls on every rank, in a new workspace."
            )

    def _raise_fault(self) -> None:
        if self._fault:
            raise type(self._fault)(*self._fault.args)


@functools.lru_cache(maxsize=1024)
def _digest(options: KernelOptions) -> int:
    return zlib.crc32(repr(options).encode())
