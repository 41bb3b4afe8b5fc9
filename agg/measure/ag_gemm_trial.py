"""A row of all-gather + GEMM: its implementations, and what each must produce."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from agg.kernels.launch import KernelCall, Launch
from agg.measure.reference import differs, reference_product, rel_error
from agg.measure.stopwatch import Stopwatch
from agg.measure.tracing import decode_marks, empty_marks
from agg.measure.trial import Finding, Trial
from agg.ops.all_gather_gemm import all_gather_gemm, all_gather_gemm_call
from agg.ops.async_tp import prepare_async_tp
from agg.ops.baselines import multiply, prepare_copy, prepare_fastest_gather
from agg.ops.pipelined import prepare_pipelined
from agg.ops.workspace import Workspace
from agg.plan.options import LaunchOptions
from agg.plan.resolve import PlannedRow
from agg.records.results import GATHERS
from agg.records.trace import Span

TOLERANCES = {torch.bfloat16: 4e-3, torch.float16: 1e-3}
# cuBLAS may round split-K partial sums to 16 bits, and forbidding that could slow the baseline.
_BASELINE_SLACK = 4


class AgGemmTrial(Trial):
    def __init__(self, row: PlannedRow, workspace: Workspace) -> None:
        super().__init__(row, workspace)
        assert isinstance(row.options, LaunchOptions)
        self.options = row.options
        self.weight = self.empty(row.shape.n, row.shape.k)
        self.out = self.empty(row.shape.m, row.shape.n)

    def bind(self, names: tuple[str, ...]) -> None:
        shard, weight, out, workspace = self.shard, self.weight, self.out, self.workspace
        gather = prepare_fastest_gather(shard, workspace) if {"gather", "serial"} & set(names) else lambda: None

        def serial() -> None:
            gather()
            multiply(self.gathered, weight, out)

        makers: dict[str, Callable[[], Launch]] = {
            "fused": lambda: self.fused_call(self.options).bind(),
            "gemm": lambda: partial(multiply, self.a, weight, out),
            "gather": lambda: gather,
            "serial": lambda: serial,
            "pipelined": lambda: prepare_pipelined(shard, weight, out, workspace),
            "copy": lambda: prepare_copy(shard, workspace),
        }
        self.make({name: makers[name] for name in names if name in makers})
        self.wait_for_compilers()
        if "async-tp" in names:
            self.make({"async-tp": lambda: prepare_async_tp(shard, weight, self.fabric)})

    def fused_call(self, options: LaunchOptions, marks: torch.Tensor | None = None) -> KernelCall:
        return all_gather_gemm_call(self.shard, self.weight, self.out, self.workspace, options, marks)

    def draw(self) -> torch.Tensor:
        # Keeps the product near 1, far from both ends of fp16's range.
        self.weight.normal_(std=self.a.shape[1] ** -0.5, generator=self.draw_a())
        return reference_product(self.a, self.weight)

    def poison(self) -> None:
        self.gathered.fill_(math.nan)
        self.out.fill_(math.nan)

    def judge(self, name: str, returned: Any, expected: torch.Tensor) -> Finding:
        gathered, out = returned if name == "async-tp" else (self.gathered, self.out)
        finding = (0.0, None) if name in GATHERS else self._judge_product(name, out, expected)
        return (
            (finding[0], f"{name} gathered a wrong A") if name != "gemm" and differs(gathered, self.a) else finding
        )

    def call_on(self, shard: torch.Tensor, out: torch.Tensor) -> None:
        all_gather_gemm(shard, self.weight, out, self.workspace, self.options)

    def judge_call(
        self, out: torch.Tensor, expected: torch.Tensor, vary: Callable[[torch.Tensor], torch.Tensor]
    ) -> Finding:
        return self._judge_product("fused", out, vary(expected))

    def _judge_product(self, name: str, out: torch.Tensor, expected: torch.Tensor) -> Finding:
        error = float(rel_error(out, expected))
        tolerance = TOLERANCES[out.dtype] * (1 if name == "fused" else _BASELINE_SLACK)
        if not math.isfinite(error):
            return math.inf, f"{name} left NaN or infinity in the output"
        return error, f"{name} had a rel_error of {error:.3g}, above {tolerance:g}," if error > tolerance else None

    def trace(self, stopwatch: Stopwatch) -> list[Span]:
        """Of a call that starts as the timed ones did."""
        marks = empty_marks(self.shard, self.out, self.options, self.fabric)
        traced = self.fused_call(self.options, marks).bind()
        self.wait_for_compilers()
        traced()
        marks.zero_()
        stopwatch.time(traced)()
        self.fabric.settle("finish its trace")
        return decode_marks(marks)
