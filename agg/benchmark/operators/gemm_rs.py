"""A row of GEMM + reduce-scatter: its implementations, and what each must produce."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from agg.benchmark.measure.fused_trial import FusedTrial
from agg.benchmark.measure.reference import reference_product
from agg.benchmark.measure.trial import Finding, vary
from agg.benchmark.operators.async_tp import prepare_async_tp_scatter
from agg.benchmark.operators.baselines import multiply
from agg.benchmark.operators.scatter_baselines import prepare_pipelined_scatter, prepare_reduce_scatter
from agg.benchmark.plan.resolve import PlannedRow
from agg.comm.fabric import Fabric
from agg.config.chunks import ceil_div
from agg.config.options import LaunchOptions
from agg.kernels.launch import KernelCall, Launch
from agg.kernels.portable.reduce_role import STRIPS
from agg.kernels.protocol import trace_events as layout
from agg.ops.gemm_rs.launch import gemm_reduce_scatter, gemm_reduce_scatter_call, prepare_gemm_reduce_scatter
from agg.ops.gemm_rs.rules import GEMM_RS
from agg.ops.workspace import TORCH_DTYPES, Workspace

# Each partial sum is rounded too.
TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 1.5e-3}


class GemmRsTrial(FusedTrial):
    operator = GEMM_RS

    @staticmethod
    def open_workspace(row: PlannedRow, fabric: Fabric) -> Workspace:
        return Workspace(fabric, row.shape.m, row.shape.n, TORCH_DTYPES[row.dtype], row.shape.n)

    def __init__(self, row: PlannedRow, workspace: Workspace) -> None:
        super().__init__(row, workspace)
        m, n, k = row.shape
        self.tolerance = TOLERANCES[workspace.dtype]
        self.a, self.weight, self.out = self.empty(m, k), self.empty(n, k), self.empty(m // self.fabric.world, n)
        self.partial = workspace.gathered(m, n)
        # Where the peers are not real: their partial sums of this rank's rows, each in its slot.
        self.peers = self.empty(m if self.fabric.emulates_peers else 0, n)
        self._own_expected = torch.empty(0)

    @cached_property
    def _scatter(self) -> Launch:
        return prepare_reduce_scatter(self.out, self.workspace)

    def prepare_fused(self) -> Launch:
        operands = self.a, self.weight, self.out, self.workspace, self.options
        prepare_gemm_reduce_scatter(*operands)
        return partial(gemm_reduce_scatter, *operands)

    def prepare_gemm(self) -> Launch:
        return partial(multiply, self.a, self.weight, self.partial)

    def prepare_reduce_scatter(self) -> Launch:
        return self._scatter

    def prepare_serial(self) -> Launch:
        gemm, scatter = self.prepare_gemm(), self._scatter
        return lambda: (gemm(), scatter())

    def prepare_pipelined(self) -> Launch:
        return prepare_pipelined_scatter(self.a, self.weight, self.out, self.workspace)

    def prepare_async_tp(self) -> Launch:
        return prepare_async_tp_scatter(self.a, self.weight, self.fabric)

    def fused_call(self, options: LaunchOptions, trace_events: torch.Tensor | None = None) -> KernelCall:
        return gemm_reduce_scatter_call(self.a, self.weight, self.out, self.workspace, options, trace_events)

    def empty_trace_events(self) -> torch.Tensor:
        cells = ceil_div(len(self.out), self.options.block_m) * ceil_div(len(self.weight), self.options.block_n)
        slots = 2 * self.fabric.spec.sm_count + cells * (self.fabric.world + STRIPS.value * layout.PER_STRIP.value)
        return torch.zeros(slots, dtype=torch.int64, device=self.fabric.device)

    def draw(self) -> torch.Tensor:
        """Each rank draws every weight, and of every A its own rows. Its own operands come last and stay."""
        rank, world, seed = self.fabric.rank, self.fabric.world, self.new_seed()
        rows, std = self.a.chunk(world), (world * self.a.shape[1]) ** -0.5
        accumulator = torch.zeros_like(self.out, dtype=torch.float32)
        for slot in reversed(range(world)):
            first_seed = seed + (rank - slot) % world * (world + 1)
            self.fill_randomly(self.weight, first_seed + world, std)
            for owner in range(world) if slot == 0 else (rank,):
                self.fill_randomly(rows[owner], first_seed + owner)
            self._own_expected = reference_product(rows[rank], self.weight)
            accumulator += self._own_expected
            if self.fabric.emulates_peers:
                self.peers.chunk(world)[slot].copy_(self._own_expected)
        self.fabric.emulate_peers(self.workspace.buffer, self.peers)
        return accumulator

    def poison(self, name: str) -> None:
        self.out.fill_(torch.nan)
        self.partial.fill_(torch.nan)
        if name == "reduce-scatter":
            multiply(self.a, self.weight, self.partial)

    def judge(self, name: str, returned: Any, expected: torch.Tensor) -> Finding:
        if name == "gemm":
            return self.judge_product(
                name, self.partial.chunk(self.fabric.world)[self.fabric.rank], self._own_expected
            )
        return self.judge_product(name, returned if name == "async-tp" else self.out, expected)

    def varied_call(self, call: int, out: torch.Tensor) -> Callable[[], object]:
        a = vary(call, self.fabric.world, self.a)

        def run() -> None:
            if self.fabric.emulates_peers:
                self.fabric.emulate_peers(self.workspace.buffer, vary(call, self.fabric.world, self.peers))
            gemm_reduce_scatter(a, self.weight, out, self.workspace, self.options)

        return run

    def judge_call(self, call: int, out: torch.Tensor, expected: torch.Tensor) -> Finding:
        return self.judge_product("fused", out, vary(call, 1, expected))
