"""A row of GEMM + reduce-scatter: its implementations, and what each must produce."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import torch

from agg.benchmark.measure.fused_trial import FusedTrial
from agg.benchmark.measure.reference import reference_product
from agg.benchmark.measure.trial import Finding, vary
from agg.benchmark.operators.async_tp import prepare_async_tp_scatter
from agg.benchmark.operators.baselines import check_shards_scales, multiply, multiply_scaled
from agg.benchmark.operators.scatter_baselines import prepare_pipelined_scatter, prepare_reduce_scatter
from agg.benchmark.plan.resolve import PlannedRow
from agg.comm.fabric import Fabric
from agg.config.options import LaunchOptions
from agg.kernels.launch import Launch
from agg.ops.buffer_turns import AlternatingCall
from agg.ops.gemm_rs.launch import (
    gemm_reduce_scatter,
    gemm_reduce_scatter_call,
    prepare_gemm_reduce_scatter,
    trace_slots,
)
from agg.ops.gemm_rs.rules import GEMM_RS
from agg.ops.operands import Scales
from agg.ops.workspace import TORCH_DTYPES, Workspace

# Each partial sum is rounded too.
TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 1.5e-3, torch.float8_e4m3fn: 6e-3}


class GemmRsTrial(FusedTrial):
    operator = GEMM_RS

    @staticmethod
    def open_workspace(row: PlannedRow, fabric: Fabric) -> Workspace:
        return Workspace(fabric, row.shape.m, row.shape.n, TORCH_DTYPES[row.dtype], row.shape.n, scatters_fp8=True)

    def __init__(self, row: PlannedRow, workspace: Workspace) -> None:
        super().__init__(row, workspace)
        m, n, k = row.shape
        self.tolerance = TOLERANCES[workspace.dtype]
        self.a, self.weight = self.empty(m, k), self.empty(n, k)
        self.out = self.empty(m // self.fabric.world, n, workspace.out_dtype)
        self.a_scales, self.weight_scales = self.empty(m, 1, torch.float32), self.empty(n, 1, torch.float32)
        self.per_row = row.dtype == "fp8"
        self.partial = workspace.partials(m, n, 0)
        # Where the peers are not real, this rank's partial sums for each stand for theirs for this rank.
        self.peers = self.empty(m if self.fabric.emulates_peers else 0, n, workspace.out_dtype)
        self._own_expected = torch.empty(0)

    def _rows_of(self, rank: int) -> slice:
        return slice(rank * len(self.out), (rank + 1) * len(self.out))

    def _scales(self, a_scales: torch.Tensor) -> Scales | None:
        if not self.workspace.is_fp8:
            return None
        return (
            Scales(a_scales, self.weight_scales) if self.per_row else Scales(a_scales[:1], self.weight_scales[:1])
        )

    def _multiply(self, rank: int | None, out: torch.Tensor) -> None:
        """One rank's rows, or all."""
        rows = slice(None) if rank is None else self._rows_of(rank)
        if self.workspace.is_fp8 and (scales := self._scales(self.a_scales[rows if self.per_row else slice(1)])):
            multiply_scaled(self.a[rows], self.weight, out, *scales, self.options.fast_accum)
        else:
            multiply(self.a if rank is None else self._a_by_rank[rank], self.weight, out)

    @cached_property
    def _a_by_rank(self) -> tuple[torch.Tensor, ...]:
        return self.a.chunk(self.fabric.world)

    @cached_property
    def _scatter(self) -> Launch:
        return prepare_reduce_scatter(self.out, self.workspace)

    def prepare_fused(self) -> Launch:
        operands = self.a, self.weight, self.out, self.workspace, self.options, self._scales(self.a_scales)
        prepare_gemm_reduce_scatter(*operands)
        return partial(gemm_reduce_scatter, *operands)

    def prepare_gemm(self) -> Launch:
        return partial(self._multiply, None, self.partial)

    def prepare_reduce_scatter(self) -> Launch:
        return self._scatter

    def prepare_serial(self) -> Launch:
        gemm, scatter = self.prepare_gemm(), self._scatter
        return lambda: (gemm(), scatter())

    def prepare_pipelined(self) -> Launch:
        check_shards_scales(self.per_row, len(self.out), self.fabric.world)
        return prepare_pipelined_scatter(self._multiply, self.out, self.workspace)

    def prepare_async_tp(self) -> Launch:
        check_shards_scales(self.per_row, len(self.out), self.fabric.world)
        scales = self._scales(self.a_scales)
        return prepare_async_tp_scatter(self.a, self.weight, self.fabric, scales, self.options.fast_accum)

    def fused_call(self, options: LaunchOptions, trace_events: torch.Tensor | None = None) -> AlternatingCall:
        scales = self._scales(self.a_scales)
        return gemm_reduce_scatter_call(
            self.a, self.weight, self.out, self.workspace, options, trace_events, scales
        )

    @property
    def operands(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.a, self.weight

    def empty_trace_events(self) -> torch.Tensor:
        slots = trace_slots(self.out, self.workspace, self.options)
        return torch.zeros(slots, dtype=torch.int64, device=self.fabric.device)

    def draw(self) -> torch.Tensor:
        """Each rank draws every weight, and of every A its own rows. Its own operands come last and stay."""
        rank, world, seed = self.fabric.rank, self.fabric.world, self.new_seed()
        accumulator = torch.zeros_like(self.out, dtype=torch.float32)
        for source in () if self.fabric.emulates_peers else set(range(world)) - {rank}:
            self._draw_operands(seed, source, [rank])
            accumulator += self._exact_product(rank)
        self._draw_operands(seed, rank, range(world))
        self._own_expected = self._exact_product(rank)
        if not self.fabric.emulates_peers:
            return accumulator + self._own_expected
        for peer in range(world):
            product = self._exact_product(peer)
            self.peers[self._rows_of(peer)] = product
            accumulator += product
        self.fabric.emulate_peers(self.workspace.buffer, self.peers)
        return accumulator

    def _draw_operands(self, seed: int, source: int, owners: Iterable[int]) -> None:
        """Rank `source`'s weight, and its rows of A for `owners`. The ranks' sum stays near 1."""
        world, is_fp8 = self.fabric.world, self.workspace.is_fp8
        seed, std = seed + source * (world + 1), (world * self.a.shape[1]) ** -0.5
        self.fill_randomly(self.weight, seed + world, 1.0 if is_fp8 else std)
        self.fill_scales(self.weight_scales, -seed - world, std, self.per_row)
        for owner in owners:
            rows = self._rows_of(owner)
            self.fill_randomly(self.a[rows], seed + owner)
            self.fill_scales(self.a_scales[rows], -seed - (owner if self.per_row else 0), 1.0, self.per_row)

    def _exact_product(self, rank: int) -> torch.Tensor:
        rows = self._rows_of(rank)
        product = reference_product(self.a[rows], self.weight)
        return product.mul_(self.a_scales[rows]).mul_(self.weight_scales.T) if self.workspace.is_fp8 else product

    def poison(self, name: str) -> None:
        self.out.fill_(torch.nan)
        self.poison_buffers()
        if self.fabric.emulates_peers:
            # On the host link the fused kernel's sums land where the baselines read theirs.
            self.fabric.emulate_peers(self.workspace.buffer, self.partial if name == "fused" else self.peers)
        if name == "reduce-scatter":
            self._multiply(None, self.partial)

    def judge(self, name: str, returned: Any, expected: torch.Tensor) -> Finding:
        if name == "gemm":
            return self.judge_product(name, self.partial[self._rows_of(self.fabric.rank)], self._own_expected)
        return self.judge_product(name, returned if name == "async-tp" else self.out, expected)

    def varied_call(self, call: int, out: torch.Tensor) -> Callable[[], object]:
        a, a_scales = (
            vary(call, self.fabric.world, self.a),
            vary(call, self.fabric.world, self.a_scales, negate=False),
        )
        return partial(
            gemm_reduce_scatter, a, self.weight, out, self.workspace, self.options, self._scales(a_scales)
        )

    def judge_call(self, call: int, out: torch.Tensor, expected: torch.Tensor) -> Finding:
        return self.judge_product("fused", out, vary(call, 1, expected))
