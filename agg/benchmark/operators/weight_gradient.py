"""A row of a weight's gradient, dW[N, K] = dY[M, N]ᵀ · A[M, K]."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from agg.benchmark.measure.fused_trial import BASELINE_SLACK
from agg.benchmark.measure.reference import differs, reference_product, rel_error
from agg.benchmark.measure.trial import Finding, GatheringTrial, Trial
from agg.benchmark.operators.ag_gemm import TOLERANCES
from agg.benchmark.operators.baselines import Gathering, multiply, prepare_fastest_gather
from agg.benchmark.plan.resolve import PlannedRow
from agg.comm.fabric import Fabric
from agg.config.options import KernelOptions
from agg.errors import Unavailable
from agg.kernels.launch import Launch
from agg.kernels.portable.transpose import transpose_into
from agg.ops.ag_gemm.launch import all_gather_gemm, prepare_all_gather_gemm
from agg.ops.ag_gemm.rules import why_not_transposed
from agg.ops.registry import AG_WGRAD, WGRAD
from agg.ops.workspace import TORCH_DTYPES, Workspace


class _WeightGradient(Trial):
    a: torch.Tensor

    def __init__(self, row: PlannedRow, workspace: Workspace) -> None:
        super().__init__(row, workspace)
        self.grad, self.out = self.empty(row.shape.m, row.shape.n), self.empty(row.shape.n, row.shape.k)

    def _product(self, a: torch.Tensor) -> Launch:
        return partial(multiply, self.grad.T, a.T, self.out)

    def _draw_grad(self, seed: int) -> torch.Tensor:
        self.fill_randomly(self.grad, seed + 1 + self.fabric.rank, len(self.grad) ** -0.5)
        return reference_product(self.grad.T, self.a.T)

    def judge(self, name: str, returned: Any, expected: torch.Tensor) -> Finding:
        error = float(rel_error(self.out, expected))
        tolerance = TOLERANCES[self.out.dtype] * (1 if name == "fused" else BASELINE_SLACK)
        if not math.isfinite(error):
            return math.inf, f"{name} left NaN or infinity in the output"
        return error, f"{name} had a rel_error of {error:.3g}, above {tolerance:g}," if error > tolerance else None

    def varied_call(self, call: int, out: torch.Tensor) -> Callable[[], object]:
        raise NotImplementedError("a weight's gradient is not checked back to back")

    def judge_call(self, call: int, out: torch.Tensor, expected: torch.Tensor) -> Finding:
        raise NotImplementedError("a weight's gradient is not checked back to back")


class AgWgradTrial(_WeightGradient, GatheringTrial):
    operator = AG_WGRAD

    @staticmethod
    def open_workspace(row: PlannedRow, fabric: Fabric) -> Workspace:
        """A layer's, which has the flags for a gather of Aᵀ."""
        return Workspace(fabric, row.shape.m, row.shape.k, TORCH_DTYPES[row.dtype], row.shape.k)

    def prepare_fused(self) -> Launch:
        """As the operators' backward pass, with the copy of A's columns that their forward pass makes."""
        fabric, (m, k) = self.fabric, self.a.shape
        if reason := why_not_transposed(m, k, fabric.world, fabric.nodes):
            raise Unavailable(f"{reason}, so a weight's gradient cannot overlap its gather")
        own = self.a.chunk(fabric.world, 1)[fabric.rank]
        columns = self.empty(k // fabric.world, m)
        operands = columns, self.grad.T, self.out.T, self.workspace.for_transposes(), KernelOptions()
        prepare_all_gather_gemm(*operands)

        def fused() -> None:
            transpose_into(own, columns)
            all_gather_gemm(*operands)

        return fused

    @cached_property
    def _gather(self) -> Gathering:
        return prepare_fastest_gather(self.shard, self.workspace)

    def prepare_serial(self) -> Launch:
        gather, grad = self._gather, self.grad.T

        def serial() -> torch.Tensor:
            gathered = gather()
            multiply(grad, gathered.T, self.out)
            return gathered

        return serial

    def prepare_gemm(self) -> Launch:
        return self._product(self.a)

    def prepare_gather(self) -> Launch:
        return self._gather

    def draw(self) -> torch.Tensor:
        return self._draw_grad(self.draw_a())

    def poison(self, name: str) -> None:
        super().poison(name)
        if self.fabric.emulates_peers:
            self.fabric.emulate_peers(self.workspace.buffer, self.a.T.contiguous() if name == "fused" else self.a)

    def judge(self, name: str, returned: Any, expected: torch.Tensor) -> Finding:
        if name in ("serial", "gather") and differs(returned, self.a):
            return math.inf, f"{name} gathered a wrong A"
        return (0.0, None) if name == "gather" else super().judge(name, returned, expected)


class WgradTrial(_WeightGradient):
    operator = WGRAD

    @staticmethod
    def open_workspace(row: PlannedRow, fabric: Fabric) -> Workspace:
        """The least there is, since nothing travels."""
        return Workspace(fabric, fabric.world, 8, TORCH_DTYPES[row.dtype])

    def __init__(self, row: PlannedRow, workspace: Workspace) -> None:
        super().__init__(row, workspace)
        self.a = self.empty(row.shape.m, row.shape.k)

    def prepare_serial(self) -> Launch:
        return self._product(self.a)

    def draw(self) -> torch.Tensor:
        seed = self.new_seed()
        self.fill_randomly(self.a, seed)
        return self._draw_grad(seed)

    def poison(self, name: str) -> None:
        self.out.fill_(torch.nan)
