"""A workspace's buffers, and the calls that launch kernels on them."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from agg.api.operands import as_rows, flat, fresh, readable_copy, why_unreadable
from agg.api.runtime import turns
from agg.api.runtime.expert_layer import run_layer
from agg.api.runtime.turns import Prepared, Turns
from agg.api.runtime.warm_up import rehearsals_that_fit, rehearse_all_reduce, rehearse_gather, rehearse_scatter
from agg.comm.bootstrap import START_GRACE_S, GivenUp, RefusedTogether
from agg.comm.fabric import Fabric
from agg.comm.out_of_memory import sharing_lack_of_memory
from agg.comm.process_group import leave_group
from agg.config.backends import ONE_SHOT, TWO_SHOT
from agg.config.options import KernelOptions, is_batch_invariant, is_on
from agg.errors import BadInput, PeerTimeout
from agg.ops.ag_gemm.launch import prepare_all_gather_gemm
from agg.ops.gather.launch import prepare_gather
from agg.ops.gemm_ar.defaults import rows_needed
from agg.ops.gemm_ar.epilogue import AfterSum
from agg.ops.gemm_ar.launch import prepare_gemm_all_reduce
from agg.ops.gemm_rs.launch import prepare_gemm_reduce_scatter
from agg.ops.operands import Scales
from agg.ops.workspace import Workspace as Buffers

_LEAST_GROWN_ROWS = 128  # per rank
_FP8_NAN = 0x7F
_OPEN_OPTIONS = KernelOptions()
_COLLECTIVES = torch.ops._c10d_functional


class OpenWorkspace:
    def __init__(self, fabric: Fabric, buffers: Buffers | None, group_name: str = "") -> None:
        """Without `buffers` it makes them as calls need them. Only unfused calls use the group."""
        self.fabric, self.turns = fabric, Turns(fabric)
        self._group_name = group_name
        self._on_gpu = fabric.device.type == "cuda"
        self._grows, self._all_buffers = buffers is None, [buffers] if buffers else []
        if buffers:
            self.buffers = buffers  # of the latest call
        # Calls that have run fused as they were given, and so need no second look.
        self.plain_calls: set[Hashable] = set()
        self._agreed: set[Hashable] = set()
        self._has_been_uneven = False
        self._warnings: set[str] = set()
        self._rehearsals: list[Callable[[], None]] | None = None  # of the calls that an example is making
        self.is_warm = False

    @classmethod
    def open(
        cls, fabric: Fabric, group_name: str, *, max_rows: int, k: int, n: int, dtype: torch.dtype
    ) -> "OpenWorkspace":
        try:
            return cls(fabric, _allocate(fabric, max_rows, k, n, dtype, "Lower max_rows"), group_name)
        except torch.OutOfMemoryError:
            leave_group(fabric)
            raise

    def check(self) -> None:
        self._finish()
        for buffers in self._all_buffers:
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
            self.buffers.close()
            self.turns.close()
            leave_group(self.fabric)

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(f"agg: {message}", stacklevel=2)

    def warm_up_weights(self, weights: Sequence[Tensor], options: KernelOptions) -> None:
        buffers, readable = self.buffers, map(self._readable, weights)
        self._rehearse(
            partial(rehearse, buffers, weight, options)
            for weight in readable
            for rehearse in rehearsals_that_fit(buffers, weight, options)
        )

    def warm_up_like(self, example: Callable[[], object]) -> None:
        rehearsals = self._rehearsals = []
        try:
            example()
        finally:
            self._rehearsals = None
        if not rehearsals:
            raise BadInput("The function made no fused call on this workspace. Pass one that does, or the weights.")
        self._rehearse(rehearsals)

    def _rehearse(self, rehearsals: Iterable[Callable[[], None]]) -> None:
        def prepare() -> Prepared:
            with torch.no_grad():
                for rehearse in rehearsals:
                    rehearse()
            self.fabric.bootstrap.require_same({"the number of calls": len(self.buffers.warm or ())}, "warm-ups")
            self.is_warm = True
            return lambda: None, None, 0, None

        self.turns.take(turns.WARM_UP, torch.Size([0]), prepare)

    def gather_matmul(
        self,
        a_shard: Tensor,
        weight: Tensor,
        options: KernelOptions,
        scale_a: Tensor | None = None,
        scale_weight: Tensor | None = None,
    ) -> Tensor:
        def prepare() -> Prepared:
            shard, readable, scales = as_rows(a_shard), self._readable(weight), _scales(scale_a, scale_weight)
            n, world = weight.shape[0], self.fabric.world
            buffers = self._room(world * len(shard), shape[-1], shard.dtype) if self._grows else self.buffers
            out = fresh((world * shape[0], *shape[1:-1], n), buffers.out_dtype, self._on_gpu)
            launch = prepare_all_gather_gemm(shard, readable, flat(out), buffers, options, scales)
            if self._rehearsals is not None:
                self._rehearsals.append(partial(rehearse_gather, buffers, readable, options))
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
            return [*products, own.T.clone(memory_format=torch.contiguous_format)]

        return self.turns.alone(work)

    def gathered_columns_times(self, columns: Tensor, right: Tensor) -> Tensor:
        """Aᵀ · right, from the ranks' shards of Aᵀ."""

        def prepare() -> Prepared:
            shard, weight, k = as_rows(columns), as_rows(right).T, self.fabric.world * len(columns)
            buffers = self._room(len(right), k, shard.dtype) if self._grows else self.buffers
            out = fresh((k, len(weight)), shard.dtype, self._on_gpu)
            launch = prepare_all_gather_gemm(shard, weight, out, buffers.for_transposes(), _OPEN_OPTIONS)
            return launch, out, (columns.shape, right.shape), (shard, weight)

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
            rows, readable, world = as_rows(a), self._readable(weight), self.fabric.world
            if shape[0] % world:
                raise BadInput(f"a has shape {tuple(shape)}. Its first dimension must divide among {world} ranks.")
            n, scales = weight.shape[0], _scales(scale_a, scale_weight)
            buffers = self._room(len(rows), n, rows.dtype) if self._grows else self.buffers
            out = fresh((shape[0] // world, *shape[1:-1], n), buffers.out_dtype, self._on_gpu)
            launch = prepare_gemm_reduce_scatter(rows, readable, flat(out), buffers, options, scales)
            if self._rehearsals is not None:
                self._rehearsals.append(partial(rehearse_scatter, buffers, readable, options))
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
            rows, readable, n = as_rows(a), self._readable(weight), weight.shape[0]
            buffers = None if self._grows else self.buffers
            if buffers is None:
                algorithm = ONE_SHOT if options.algorithm == ONE_SHOT else TWO_SHOT
                buffers = self._room(rows_needed(algorithm, len(rows), self.fabric.world), n, rows.dtype)
            outs = [fresh((*a.shape[:-1], n), a.dtype, a.is_cuda) for _ in range(1 if norm_weight is None else 2)]
            after = AfterSum(
                bias=_aligned(bias),
                residual=None if residual is None else as_rows(residual),
                norm_weight=_aligned(norm_weight),
                normed=None if norm_weight is None else flat(outs[1]),
                eps=eps,
            )
            launch = prepare_gemm_all_reduce(rows, readable, flat(outs[0]), buffers, options, after)
            if self._rehearsals is not None:
                self._rehearsals.append(partial(rehearse_all_reduce, buffers, readable, options, after))
            given = bias is not None, residual is not None, norm_weight is not None
            return launch, outs, (a.shape, n, given), (rows, readable, after)

        return self.turns.take(turns.MATMUL_ALL_REDUCE, a.shape, prepare)

    def moe(self, options: KernelOptions, *operands: Tensor) -> Tensor:
        return run_layer(self.turns, self.buffers, self.warn_once, options, *operands)

    def gather(self, shard: Tensor) -> Tensor:
        """As `gathered`."""

        def prepare() -> Prepared:
            rows = as_rows(shard)
            if self._grows:
                self._room(self.fabric.world * len(rows), rows.shape[1], rows.dtype)
            return prepare_gather(rows, self.buffers), None, shard.shape, rows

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

    def unfused_gather(self, shard: Tensor) -> Tensor:
        """Along the first dimension, by the process group. It moves bytes, since gloo knows no FP8."""
        self._enter_unfused(turns.UNFUSED_GATHER, "all-gather", shard)
        out = shard.new_empty(self.fabric.world * len(shard), *shard.shape[1:])
        if shard.numel():  # not by the functional collective, which crashes in gloo on a GPU's tensors
            whole, own = (one.as_strided([one.numel()], [1]).view(torch.uint8) for one in (out, shard.contiguous()))
            _resolve_process_group(self._group_name)._allgather_base(whole, own).wait()  # type: ignore[arg-type]
        return out

    def unfused_scatter(self, partial_sums: Tensor) -> Tensor:
        self._enter_unfused(turns.UNFUSED_SCATTER, "reduce-scatter", partial_sums)
        world = self.fabric.world
        if not partial_sums.numel():
            return partial_sums.new_empty(len(partial_sums) // world, *partial_sums.shape[1:])
        pending = _COLLECTIVES.reduce_scatter_tensor(partial_sums.contiguous(), "sum", world, self._group_name)
        return _COLLECTIVES.wait_tensor(pending)

    def _enter_unfused(self, kind: int, collective: str, operand: Tensor) -> None:
        """The hosts meet on a new shape, as for a kernel. A collective that ranks differ in would hang or abort."""

        def prepare() -> Prepared:
            self.fabric.abort_flag.check()
            if (case := (kind, operand.shape, operand.dtype)) not in self._agreed:
                call = {"the operator": f"an unfused {collective}", "its input": f"{tuple(case[1])} in {case[2]}"}
                self.fabric.bootstrap.require_same(call, "calls")
                self._agreed.add(case)
            return lambda: None, None, (operand.shape, operand.dtype.itemsize), None

        self.turns.take(kind, operand.shape, prepare)

    def extents(self, shape: torch.Size, dim: int) -> list[int]:
        """How long each rank's shard is along `dim`, given this rank's shape.

        The hosts meet to find out, except after a warm-up or on a shape that all have had before. Once their
        shards have differed, a known shape proves nothing, and they meet on every call.
        """
        if (self.is_warm or (shape, dim) in self._agreed) and not self._has_been_uneven:
            return [shape[dim]] * self.fabric.world
        found: list[int] = []
        self.turns.take(turns.MEETING, shape, lambda: (lambda: found.extend(self._meet(shape, dim)), None, 0, None))
        if len(set(found)) > 1:
            self._has_been_uneven = True
            self.plain_calls.clear()
        elif shape.numel():
            self._agreed.add((shape, dim))
        return found

    def _meet(self, shape: torch.Size, dim: int) -> list[int]:
        own = {"the operator": "all_gather_matmul", "shape": list(shape), "dim": dim}
        calls = self.fabric.bootstrap.exchange(own, "report its shard's shape", START_GRACE_S)
        for rank, call in enumerate(calls):
            if not isinstance(call, dict) or "shape" not in call:
                raise BadInput(f"Rank {rank} is in another call than this one. Make the same calls on every rank.")
            if _across(call) != _across(calls[0]):
                shapes = (f"{tuple(one['shape'])} along dimension {one['dim']}" for one in (calls[0], call))
                raise RefusedTogether(
                    f"Rank 0 gathers {next(shapes)}, and rank {rank} {next(shapes)}. "
                    "The shards may differ in that one dimension only."
                )
        return [call["shape"][dim] for call in calls]

    def remember_plain(self, call: Hashable) -> None:
        if not self._has_been_uneven:
            self.plain_calls.add(call)

    def _readable(self, weight: Tensor) -> Tensor:
        """The call stays fused: alignment can differ between ranks, which must all take the same path."""
        if reason := why_unreadable(weight):
            self.warn_once(f"{reason}, so every call copies it. Store it contiguous and aligned.")
            return readable_copy(weight)
        return weight

    def _room(self, rows: int, width: int, dtype: torch.dtype) -> Buffers:
        """The oldest buffers that fit, so that a shape never moves. None is freed, as a CUDA graph may use it."""
        for buffers in self._all_buffers:
            if rows <= buffers.max_rows and width == buffers.k and dtype == buffers.dtype:
                break
        else:
            world = self.fabric.world
            max_rows = world * max(_LEAST_GROWN_ROWS, 1 << (rows // world - 1).bit_length())
            call = {"the number of rows": rows, "their width": width, "the dtype": str(dtype)}
            self.fabric.bootstrap.require_same(call, "calls")
            with torch.device("cpu"), torch.inference_mode(False):
                buffers = _allocate(self.fabric, max_rows, width, width, dtype, "Use fewer tokens in a call")
            self._all_buffers.append(buffers)
        self.buffers = buffers
        return buffers


def _allocate(fabric: Fabric, max_rows: int, k: int, n: int, dtype: torch.dtype, remedy: str) -> Buffers:
    try:
        with sharing_lack_of_memory(fabric.bootstrap):
            return Buffers(fabric, max_rows, k, dtype, n, scatters_fp8=True)
    except GivenUp as reason:
        raise torch.OutOfMemoryError(
            f"{reason} The workspace needs {max_rows} rows of {max(k, n)}. {remedy}."
        ) from None


def _scales(scale_a: Tensor | None, scale_weight: Tensor | None) -> Scales | None:
    if scale_a is None or scale_weight is None:
        return None
    return Scales(_vector(scale_a), _vector(scale_weight))


def _vector(scale: Tensor) -> Tensor:
    """In one layout, whatever shape it came in."""
    return scale.contiguous().as_strided((scale.numel(),), (1,))


def _aligned(vector: Tensor | None) -> Tensor | None:
    if vector is None or (vector.is_contiguous() and not vector.data_ptr() % 16):
        return vector
    return vector.clone(memory_format=torch.contiguous_format)


def _across(call: dict[str, Any]) -> tuple[list[int], list[int]]:
    """A shard's extents before and after the one that is gathered."""
    return call["shape"][: call["dim"]], call["shape"][call["dim"] + 1 :]
