"""What lies behind a workspace's handle: the calls that launch its kernels."""

import warnings
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from agg.api.operands import aligned, as_rows, flat, fresh, readable_copy, why_unreadable
from agg.api.runtime import turns
from agg.api.runtime.buffer_pool import BufferPool, allocate
from agg.api.runtime.expert_layer import run_layer
from agg.api.runtime.meetings import Meetings
from agg.api.runtime.turns import Prepared, Turns
from agg.api.runtime.unfused import Unfused
from agg.api.runtime.warm_up import WarmUp, rehearse_all_reduce, rehearse_gather, rehearse_scatter
from agg.comm.fabric import Fabric
from agg.comm.process_group import leave_group
from agg.config.backends import ONE_SHOT, TWO_SHOT
from agg.config.options import OPEN_OPTIONS, KernelOptions, is_batch_invariant, is_on
from agg.errors import BadInput, PeerTimeout
from agg.kernels.portable.transpose import transpose_into
from agg.ops.ag_gemm.launch import prepare_all_gather_gemm
from agg.ops.ag_gemm.unfused import prepare_gather_then_multiply
from agg.ops.gather.launch import prepare_gather
from agg.ops.gemm_ar.defaults import rows_needed
from agg.ops.gemm_ar.epilogue import AfterSum
from agg.ops.gemm_ar.launch import prepare_gemm_all_reduce
from agg.ops.gemm_rs.launch import prepare_gemm_reduce_scatter
from agg.ops.operands import Scales
from agg.ops.workspace import Workspace as Buffers

_FP8_NAN = 0x7F


class OpenWorkspace:
    def __init__(self, fabric: Fabric, buffers: Buffers | None, group_name: str = "") -> None:
        """Without `buffers` it makes them as calls need them. Only unfused calls use the group."""
        self.fabric, self.turns, self.pool = fabric, Turns(fabric), BufferPool(fabric, buffers)
        self.meetings = Meetings(fabric, self.turns)
        self.unfused = Unfused(group_name, fabric.world, self.meetings)
        self.warm_up = WarmUp(fabric, self.turns, self.pool, self.meetings)
        self._fixed, self._on_gpu = buffers, fabric.device.type == "cuda"
        self._warnings: set[str] = set()

    @classmethod
    def open(
        cls, fabric: Fabric, group_name: str, *, max_rows: int, k: int, n: int, dtype: torch.dtype
    ) -> "OpenWorkspace":
        try:
            return cls(fabric, allocate(fabric, max_rows, k, n, dtype, "Lower max_rows"), group_name)
        except torch.OutOfMemoryError:
            leave_group(fabric)
            raise

    @property
    def buffers(self) -> Buffers:
        """Of the latest call."""
        return self.pool.latest

    def check(self) -> None:
        self._finish()
        for buffers in self.pool.held:
            buffers.raise_reports()

    def _finish(self) -> None:
        self.turns.raise_fault()
        try:
            self.fabric.synchronize()
        except PeerTimeout as error:
            raise self.turns.explained(error) from None

    def close(self) -> None:
        self._finish()
        try:
            self.buffers.raise_reports()
        finally:  # only this rank may have one, and its peers wait for it
            self.pool.close()
            self.turns.close()
            leave_group(self.fabric)

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(f"agg: {message}", stacklevel=2)

    def gather_matmul(
        self,
        a_shard: Tensor,
        weight: Tensor,
        options: KernelOptions,
        scale_a: Tensor | None = None,
        scale_weight: Tensor | None = None,
    ) -> Tensor:
        def prepare() -> Prepared:
            shard, readable, scales = as_rows(a_shard), self.readable(weight), _scales(scale_a, scale_weight)
            n, world = weight.shape[0], self.fabric.world
            buffers = self._fixed or self.pool.room(world * len(shard), shape[-1], shard.dtype)
            out = fresh((world * shape[0], *shape[1:-1], n), buffers.out_dtype, self._on_gpu)
            launch = prepare_all_gather_gemm(shard, readable, flat(out), buffers, options, scales)
            if buffers.faster_unfused and _is_faster_unfused(buffers, flat(out), readable, options):
                launch = prepare_gather_then_multiply(shard, readable, flat(out), buffers)
            if self.warm_up.is_listening:
                self.warm_up.note(buffers, rehearse_gather, readable, options)
            return launch, out, (shape, n), (shard, readable, scales)

        return self.turns.take(turns.GATHER_MATMUL, shape := a_shard.shape, prepare)

    def gather_matmuls(
        self,
        a_shard: Tensor,
        weights: Sequence[Tensor],
        options: KernelOptions,
        keep: bool,
        scale_a: Tensor | None = None,
        scale_weight: Tensor | None = None,
    ) -> list[Tensor]:
        """A product for each weight and, with `keep`, a copy of the gathered A. Scales go with one weight only.

        The gather hides behind the widest product. The others read the rows that it left in the workspace, unless
        they must be batch-invariant, which cuBLAS is not.
        """

        def work() -> list[Tensor]:
            widest = max(range(len(weights)), key=lambda index: len(weights[index]))
            fused = self.gather_matmul(a_shard, weights[widest], options, scale_a, scale_weight)
            if len(weights) == 1 and not keep:
                return [fused]
            rows = self.gathered(a_shard).view(*fused.shape[:-1], -1)
            kept, fuses_all = [rows.clone()] if keep else [], is_batch_invariant(options, self.fabric.spec.arch)

            def product(weight: Tensor) -> Tensor:
                return self.gather_matmul(a_shard, weight, options) if fuses_all else rows @ weight.T

            return [fused if index == widest else product(weight) for index, weight in enumerate(weights)] + kept

        return self.turns.alone(work)

    def gather_matmuls_and_columns(
        self, a_shard: Tensor, weights: Sequence[Tensor], options: KernelOptions
    ) -> list[Tensor]:
        """A product for each weight, and this rank's shard of the gathered Aᵀ."""

        def work() -> list[Tensor]:
            products = self.gather_matmuls(a_shard, weights, options, keep=False)
            own = self.gathered(a_shard).chunk(self.fabric.world, 1)[self.fabric.rank]
            return [*products, transpose_into(own, own.new_empty(own.shape[::-1]))]

        return self.turns.alone(work)

    def times_gathered_columns(self, left: Tensor, columns: Tensor) -> Tensor:
        """leftᵀ · A, from the ranks' shards of Aᵀ. The kernel makes Aᵀ · left, and stores it transposed."""

        def prepare() -> Prepared:
            shard, weight, k = as_rows(columns), as_rows(left).T, self.fabric.world * len(columns)
            buffers = self._fixed or self.pool.room(len(left), k, shard.dtype)
            out = fresh((len(weight), k), shard.dtype, self._on_gpu)
            launch = prepare_all_gather_gemm(shard, weight, out.T, buffers.for_transposes(), OPEN_OPTIONS)
            return launch, out, (columns.shape, left.shape), (shard, weight)

        return self.turns.take(turns.GATHER, columns.shape, prepare)

    def matmul_scatter(
        self,
        a: Tensor,
        weight: Tensor,
        options: KernelOptions,
        scale_a: Tensor | None = None,
        scale_weight: Tensor | None = None,
    ) -> Tensor:
        def prepare() -> Prepared:
            rows, readable, world = as_rows(a), self.readable(weight), self.fabric.world
            if shape[0] % world:
                raise BadInput(f"a has shape {tuple(shape)}. Its first dimension must divide among {world} ranks.")
            n, scales = weight.shape[0], _scales(scale_a, scale_weight)
            buffers = self._fixed or self.pool.room(len(rows), n, rows.dtype)
            out = fresh((shape[0] // world, *shape[1:-1], n), buffers.out_dtype, self._on_gpu)
            launch = prepare_gemm_reduce_scatter(rows, readable, flat(out), buffers, options, scales)
            if self.warm_up.is_listening:
                self.warm_up.note(buffers, rehearse_scatter, readable, options)
            inbox = is_on(options, "flags_in_data", self.fabric.spec.arch)
            return launch, out, (shape, n, inbox), (rows, readable, scales)

        return self.turns.take(turns.MATMUL_SCATTER, shape := a.shape, prepare)

    def matmul_all_reduce(
        self,
        a: Tensor,
        weight: Tensor,
        options: KernelOptions,
        bias: Tensor | None,
        residual: Tensor | None,
        norm_weight: Tensor | None,
        eps: float,
    ) -> list[Tensor]:
        """The hidden state and, with a norm, the normed one."""

        def prepare() -> Prepared:
            rows, readable, n = as_rows(a), self.readable(weight), weight.shape[0]
            if (buffers := self._fixed) is None:
                algorithm = ONE_SHOT if options.algorithm == ONE_SHOT else TWO_SHOT
                buffers = self.pool.room(rows_needed(algorithm, len(rows), self.fabric.world), n, rows.dtype)
            outs = [fresh((*a.shape[:-1], n), a.dtype, a.is_cuda) for _ in range(1 if norm_weight is None else 2)]
            after = AfterSum(
                bias=aligned(bias),
                residual=None if residual is None else as_rows(residual),
                norm_weight=aligned(norm_weight),
                normed=None if norm_weight is None else flat(outs[1]),
                eps=eps,
            )
            launch = prepare_gemm_all_reduce(rows, readable, flat(outs[0]), buffers, options, after)
            if self.warm_up.is_listening:
                self.warm_up.note(buffers, partial(rehearse_all_reduce, after=after), readable, options)
            given = bias is not None, residual is not None, norm_weight is not None
            return launch, outs, (a.shape, n, given), (rows, readable, after)

        return self.turns.take(turns.MATMUL_ALL_REDUCE, a.shape, prepare)

    def moe(self, options: KernelOptions, *operands: Tensor) -> Tensor:
        return run_layer(self.turns, self.buffers, self.warn_once, options, *operands)

    def gather(self, shard: Tensor) -> Tensor:
        """As `gathered`."""

        def prepare() -> Prepared:
            rows = as_rows(shard)
            buffers = self._fixed or self.pool.room(self.fabric.world * len(rows), rows.shape[1], rows.dtype)
            return prepare_gather(rows, buffers), None, shard.shape, rows

        self.turns.take(turns.GATHER, shard.shape, prepare)
        return self.gathered(shard)

    def gathered(self, shard: Tensor) -> Tensor:
        """All ranks' rows as the latest call gathered them, in the workspace's own memory: valid until the next.

        If a wait has expired, one of them is NaN, which spoils every sum over the rows.
        """
        rows = self.buffers.gathered(self.fabric.world * shard.shape[:-1].numel(), shard.shape[-1])
        first, nan = (rows[0].view(torch.uint8), _FP8_NAN) if rows.dtype.itemsize == 1 else (rows[0], torch.nan)
        first.masked_fill_(self.fabric.abort_flag.is_raised(), nan)
        return rows

    def readable(self, weight: Tensor) -> Tensor:
        """The call stays fused: alignment can differ between ranks, which must all take the same path."""
        if reason := why_unreadable(weight):
            self.warn_once(f"{reason}, so every call copies it. Store it contiguous and aligned.")
            return readable_copy(weight)
        return weight


def _is_faster_unfused(buffers: Buffers, out: Tensor, weight: Tensor, options: KernelOptions) -> bool:
    """Given options ask for the fused kernel, and a warm-up has prepared nothing else."""
    is_open = options == OPEN_OPTIONS and buffers.warm is None and weight.is_contiguous()
    return is_open and (len(out), *weight.shape) in buffers.faster_unfused


def _scales(scale_a: Tensor | None, scale_weight: Tensor | None) -> Scales | None:
    if scale_a is None or scale_weight is None:
        return None
    return Scales(_vector(scale_a), _vector(scale_weight))


def _vector(scale: Tensor) -> Tensor:
    """In one layout, whatever shape it came in."""
    return scale.contiguous().as_strided((scale.numel(),), (1,))
