"""A row of all-gather + GEMM: its implementations, and what each must produce."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from agg.benchmark.measure.fused_trial import FusedTrial
from agg.benchmark.measure.reference import differs, reference_product
from agg.benchmark.measure.trial import Finding, GatheringTrial, vary
from agg.benchmark.operators.async_tp import prepare_async_tp
from agg.benchmark.operators.baselines import (
    Gathering,
    check_shards_scales,
    multiply,
    multiply_scaled,
    prepare_fastest_gather,
)
from agg.benchmark.operators.pipelined import prepare_pipelined
from agg.benchmark.plan.resolve import PlannedRow
from agg.benchmark.records.results import GATHERS
from agg.config.options import LaunchOptions
from agg.kernels.launch import Launch
from agg.ops.ag_gemm.launch import all_gather_gemm, all_gather_gemm_call, prepare_all_gather_gemm, trace_slots
from agg.ops.ag_gemm.rules import AG_GEMM
from agg.ops.buffer_turns import AlternatingCall
from agg.ops.gather.launch import prepare_copy
from agg.ops.operands import Scales
from agg.ops.workspace import Workspace

TOLERANCES = {torch.bfloat16: 4e-3, torch.float16: 1e-3, torch.float8_e4m3fn: 6e-3}


class AgGemmTrial(GatheringTrial, FusedTrial):
    operator = AG_GEMM

    def __init__(self, row: PlannedRow, workspace: Workspace) -> None:
        super().__init__(row, workspace)
        self.tolerance = TOLERANCES[workspace.dtype]
        self.weight = self.empty(row.shape.n, row.shape.k)
        self.out = self.empty(row.shape.m, row.shape.n, workspace.out_dtype)
        # FP8's. The baselines are given all of A's for nothing.
        self.a_scales, self.weight_scales = (self.empty(rows, 1, torch.float32) for rows in row.shape[:2])
        self.per_row = row.dtype == "fp8"

    def _scales(self, rows: slice, a_scales: torch.Tensor | None = None) -> Scales | None:
        if not self.workspace.is_fp8:
            return None
        a_scales = self.a_scales if a_scales is None else a_scales
        return (
            Scales(a_scales[rows], self.weight_scales)
            if self.per_row
            else Scales(a_scales[:1], self.weight_scales[:1])
        )

    def _rows_of(self, rank: int) -> slice:
        return slice(rank * len(self.shard), (rank + 1) * len(self.shard))

    def _multiply(self, a: torch.Tensor, rank: int | None) -> None:
        """One rank's rows, or all."""
        rows = slice(None) if rank is None else self._rows_of(rank)
        if scales := self._scales(rows):
            multiply_scaled(a, self.weight, self.out[rows], *scales, self.options.fast_accum)
        else:
            multiply(a, self.weight, self.out[rows])

    def _own_scales(self) -> Scales | None:
        return self._scales(self._rows_of(self.fabric.rank))

    @cached_property
    def _gather(self) -> Gathering:
        """Chosen once, so that `serial` runs the gather that is timed alone."""
        return prepare_fastest_gather(self.shard, self.workspace)

    def prepare_fused(self) -> Launch:
        operands = self.shard, self.weight, self.out, self.workspace, self.options, self._own_scales()
        prepare_all_gather_gemm(*operands)
        return partial(all_gather_gemm, *operands)

    def prepare_gemm(self) -> Launch:
        return partial(self._multiply, self.a, None)

    def prepare_gather(self) -> Launch:
        return self._gather

    def prepare_serial(self) -> Launch:
        gather = self._gather

        def serial() -> torch.Tensor:
            gathered = gather()
            self._multiply(gathered, None)
            return gathered

        return serial

    def prepare_pipelined(self) -> Launch:
        check_shards_scales(self.per_row, len(self.shard), self.fabric.world)
        return prepare_pipelined(self.shard, self._multiply, self.workspace)

    def prepare_async_tp(self) -> Launch:
        check_shards_scales(self.per_row, len(self.shard), self.fabric.world)
        return prepare_async_tp(self.shard, self.weight, self.fabric, self._own_scales(), self.options.fast_accum)

    def prepare_copy(self) -> Launch:
        return prepare_copy(self.shard, self.workspace)

    def prepare_copy_engine(self) -> Launch:
        return prepare_pipelined(self.shard, None, self.workspace)

    def fused_call(self, options: LaunchOptions, trace_events: torch.Tensor | None = None) -> AlternatingCall:
        scales = self._own_scales()
        return all_gather_gemm_call(
            self.shard, self.weight, self.out, self.workspace, options, trace_events, scales
        )

    @property
    def operands(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.shard, self.weight

    def empty_trace_events(self) -> torch.Tensor:
        slots = trace_slots(self.shard, self.out, self.workspace, self.options)
        return torch.zeros(slots, dtype=torch.int64, device=self.fabric.device)

    def draw(self) -> torch.Tensor:
        # Keeps the product near 1, far from both ends of fp16's range.
        seed, std = self.draw_a(), self.a.shape[1] ** -0.5
        own_seed = seed + 1 + self.fabric.rank
        self.fill_randomly(self.weight, own_seed, 1.0 if self.workspace.is_fp8 else std)
        product = reference_product(self.a, self.weight)
        if not self.workspace.is_fp8:
            return product
        self.fill_scales(self.a_scales, seed - 1, 1.0, self.per_row)
        self.fill_scales(self.weight_scales, -own_seed, std, self.per_row)
        self.fabric.emulate_peers(self.workspace.buffer, self.a_scales, self.a.nbytes)
        return product.mul_(self.a_scales).mul_(self.weight_scales.T)

    def judge(self, name: str, returned: Any, expected: torch.Tensor) -> Finding:
        if name == "async-tp":  # at its fastest it keeps no A, and a wrong one shows in the product
            return self.judge_product(name, returned, expected)
        gathered = self.gathered if returned is None else returned  # agg's own calls return nothing
        finding = (0.0, None) if name in GATHERS else self.judge_product(name, self.out, expected)
        return (
            (finding[0], f"{name} gathered a wrong A") if name != "gemm" and differs(gathered, self.a) else finding
        )

    def varied_call(self, call: int, out: torch.Tensor) -> Callable[[], object]:
        shard, a_scales = vary(call, 1, self.shard), vary(call, self.fabric.world, self.a_scales, negate=False)
        scales = self._scales(self._rows_of(self.fabric.rank), a_scales)

        def run() -> None:
            self.emulate_varied_peers(call)
            if scales:
                self.fabric.emulate_peers(self.workspace.buffer, a_scales, self.a.nbytes)
            all_gather_gemm(shard, self.weight, out, self.workspace, self.options, scales)

        return run

    def judge_call(self, call: int, out: torch.Tensor, expected: torch.Tensor) -> Finding:
        return self.judge_product("fused", out, vary(call, self.fabric.world, expected))
