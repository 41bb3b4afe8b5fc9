"""What the trials of the operators with a GEMM share: their kernel can be traced and tuned."""

import math
from abc import abstractmethod

import torch

from agg.benchmark.measure.reference import rel_error
from agg.benchmark.measure.stopwatch import Stopwatch
from agg.benchmark.measure.tracing import decode_trace_events
from agg.benchmark.measure.trial import Finding, Trial
from agg.benchmark.plan.resolve import PlannedRow
from agg.benchmark.records.trace import Span
from agg.config.options import LaunchOptions
from agg.ops.buffer_turns import AlternatingCall
from agg.ops.workspace import Workspace

# cuBLAS and NCCL may round partial sums to 16 bits, and forbidding that could slow the baselines.
BASELINE_SLACK = 4


class FusedTrial(Trial):
    tolerance: float

    def __init__(self, row: PlannedRow, workspace: Workspace) -> None:
        super().__init__(row, workspace)
        assert isinstance(row.options, LaunchOptions)
        self.options, self.epilogue = row.options, row.epilogue

    @property
    @abstractmethod
    def operands(self) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's part of A, and its weight."""

    @abstractmethod
    def fused_call(self, options: LaunchOptions, trace_events: torch.Tensor | None = None) -> AlternatingCall:
        """agg's own kernel on this trial's operands."""

    @abstractmethod
    def empty_trace_events(self) -> torch.Tensor:
        """Room for the trace events of one traced call."""

    def fill_scales(self, scales: torch.Tensor, seed: int, size: float, per_row: bool) -> None:
        """FP8's, around `size`. A scale per tensor is repeated for every row."""
        self.fill_randomly(scales, seed, 0.5).exp_().mul_(size)
        if not per_row:
            scales.fill_(float(scales[0]))

    def judge_product(self, name: str, out: torch.Tensor, expected: torch.Tensor) -> Finding:
        error = float(rel_error(out, expected))
        tolerance = self.tolerance * (1 if name == "fused" else BASELINE_SLACK)
        if not math.isfinite(error):
            return math.inf, f"{name} left NaN or infinity in the output"
        return error, f"{name} had a rel_error of {error:.3g}, above {tolerance:g}," if error > tolerance else None

    def trace(self, stopwatch: Stopwatch) -> list[Span]:
        """Of a call that starts as the timed ones did."""
        trace_events = self.empty_trace_events()
        traced = self.fused_call(self.options, trace_events).bind()
        self.wait_for_compilers()
        traced()
        trace_events.zero_()
        stopwatch.time(traced)()
        self.fabric.settle("finish its trace")
        return decode_trace_events(trace_events)
