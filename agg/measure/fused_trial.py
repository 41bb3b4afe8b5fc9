"""What the trials of the operators with a GEMM share: their kernel can be traced and tuned."""

import math
from abc import abstractmethod

import torch

from agg.kernels.launch import KernelCall
from agg.measure.reference import rel_error
from agg.measure.stopwatch import Stopwatch
from agg.measure.tracing import decode_marks
from agg.measure.trial import Finding, Trial
from agg.ops.workspace import Workspace
from agg.plan.options import LaunchOptions
from agg.plan.resolve import PlannedRow
from agg.records.trace import Span

# cuBLAS and NCCL may round partial sums to 16 bits, and forbidding that could slow the baselines.
_BASELINE_SLACK = 4


class FusedTrial(Trial):
    tolerance: float

    def __init__(self, row: PlannedRow, workspace: Workspace) -> None:
        super().__init__(row, workspace)
        assert isinstance(row.options, LaunchOptions)
        self.options = row.options

    @abstractmethod
    def fused_call(self, options: LaunchOptions, marks: torch.Tensor | None = None) -> KernelCall:
        """agg's own kernel on this trial's operands."""

    @abstractmethod
    def empty_marks(self) -> torch.Tensor:
        """Room for the marks of one traced call."""

    def judge_product(self, name: str, out: torch.Tensor, expected: torch.Tensor) -> Finding:
        error = float(rel_error(out, expected))
        tolerance = self.tolerance * (1 if name == "fused" else _BASELINE_SLACK)
        if not math.isfinite(error):
            return math.inf, f"{name} left NaN or infinity in the output"
        return error, f"{name} had a rel_error of {error:.3g}, above {tolerance:g}," if error > tolerance else None

    def trace(self, stopwatch: Stopwatch) -> list[Span]:
        """Of a call that starts as the timed ones did."""
        marks = self.empty_marks()
        traced = self.fused_call(self.options, marks).bind()
        self.wait_for_compilers()
        traced()
        marks.zero_()
        stopwatch.time(traced)()
        self.fabric.settle("finish its trace")
        return decode_marks(marks)
