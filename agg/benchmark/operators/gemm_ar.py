"""A row of GEMM + all-reduce: its implementations, and what each must produce."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F

from agg.benchmark.measure.fused_trial import FusedTrial
from agg.benchmark.measure.reference import reference_product
from agg.benchmark.measure.trial import Finding, vary
from agg.benchmark.operators.all_reduce_baselines import (
    Summing,
    Unfused,
    prepare_epilogue,
    prepare_torch_all_reduce,
)
from agg.benchmark.operators.gemm_rs import TOLERANCES
from agg.benchmark.plan.resolve import PlannedRow
from agg.comm.fabric import Fabric
from agg.config.backends import ONE_SHOT, TWO_SHOT
from agg.config.options import LaunchOptions
from agg.kernels.launch import Launch
from agg.ops.buffer_turns import AlternatingCall
from agg.ops.gemm_ar.defaults import choose_algorithm, rows_for_a_sweep
from agg.ops.gemm_ar.epilogue import PLAIN_SUM, AfterSum
from agg.ops.gemm_ar.launch import gemm_all_reduce, gemm_all_reduce_call, prepare_gemm_all_reduce, trace_slots
from agg.ops.gemm_ar.rules import GEMM_AR
from agg.ops.workspace import TORCH_DTYPES, Workspace


class GemmArTrial(FusedTrial):
    """Whatever goes to an emulated peer comes back as that peer's, so there each algorithm has a sum of its own."""

    operator = GEMM_AR

    @staticmethod
    def open_workspace(row: PlannedRow, fabric: Fabric) -> Workspace:
        assert isinstance(row.options, LaunchOptions)
        rows = rows_for_a_sweep(row.options.algorithm, row.shape.m, fabric.world, fabric.spec.sm_count)
        return Workspace(fabric, rows, row.shape.n, TORCH_DTYPES[row.dtype], row.shape.n)

    def __init__(self, row: PlannedRow, workspace: Workspace) -> None:
        super().__init__(row, workspace)
        m, n, k = row.shape
        self.tolerance = TOLERANCES[workspace.dtype]
        self.a, self.weight, self.out = self.empty(m, k), self.empty(n, k), self.empty(m, n)
        self.after = PLAIN_SUM
        if row.epilogue:
            self.after = AfterSum(
                residual=self.empty(m, n), norm_weight=self.empty(1, n)[0], normed=self.empty(m, n)
            )
        self._unfused = Unfused(self.a, self.weight, workspace)
        # The baselines' follows the rule, whatever the fused kernel was told.
        self._algorithm = choose_algorithm(workspace.problem(GEMM_AR, row.shape))
        self._own_product = torch.empty(0)
        self._sums: list[torch.Tensor] = []
        self._varied_normed: dict[int, torch.Tensor | None] = {}

    @property
    def operands(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.a, self.weight

    @cached_property
    def _all_reduce(self) -> Summing:
        return self._unfused.prepare_all_reduce(self._algorithm)

    def _with_epilogue(self, summing: Summing) -> Summing:
        if not self.epilogue:
            return summing
        finish, out = prepare_epilogue(self.out, self.after), self.out
        return lambda: (finish(summing()), out)[1]

    def prepare_fused(self) -> Launch:
        operands = self.a, self.weight, self.out, self.workspace, self.options, self.after
        prepare_gemm_all_reduce(*operands)
        return partial(gemm_all_reduce, *operands)

    def prepare_gemm(self) -> Launch:
        return self._unfused.multiply

    def prepare_all_reduce(self) -> Launch:
        return self._all_reduce

    def prepare_serial(self) -> Launch:
        gemm, all_reduce = self._unfused.multiply, self._all_reduce
        return self._with_epilogue(lambda: (gemm(), all_reduce())[1])

    def prepare_pipelined(self) -> Launch:
        return self._with_epilogue(self._unfused.prepare_pipelined())

    def prepare_torch_one_shot(self) -> Launch:
        return self._with_epilogue(prepare_torch_all_reduce(ONE_SHOT, self.a, self.weight, self.fabric))

    def prepare_torch_two_shot(self) -> Launch:
        return self._with_epilogue(prepare_torch_all_reduce(TWO_SHOT, self.a, self.weight, self.fabric))

    def fused_call(self, options: LaunchOptions, trace_events: torch.Tensor | None = None) -> AlternatingCall:
        return gemm_all_reduce_call(
            self.a, self.weight, self.out, self.workspace, options, trace_events, self.after
        )

    def empty_trace_events(self) -> torch.Tensor:
        slots = trace_slots(self.out, self.workspace, self.options)
        return torch.zeros(slots, dtype=torch.int64, device=self.fabric.device)

    def draw(self) -> torch.Tensor:
        """Each rank draws every rank's operands. Its own come last and stay. The ranks' sum is near 1."""
        rank, world, seed = self.fabric.rank, self.fabric.world, self.new_seed()
        if self.after.residual is not None and self.after.norm_weight is not None:
            self.fill_randomly(self.after.residual, seed + 2 * world)
            self.fill_randomly(self.after.norm_weight, seed + 2 * world + 1, 0.25).add_(1)
        summed = torch.zeros_like(self.out, dtype=torch.float32)
        for source in [rank] if self.fabric.emulates_peers else sorted(range(world), key=rank.__eq__):
            self.fill_randomly(self.a, seed + 2 * source)
            self.fill_randomly(self.weight, seed + 2 * source + 1, (world * self.a.shape[1]) ** -0.5)
            self._own_product = reference_product(self.a, self.weight)
            summed += self._own_product
        self._sums = [summed]
        if self.fabric.emulates_peers:
            gathered = self._padded(summed).unflatten(0, (world, -1)).sum(0).repeat(world, 1)
            self.fabric.emulate_peers(self._unfused.peers_sums, gathered.to(self.out.dtype))
            self._sums = [gathered[: len(summed)], summed.mul_(world)]  # of two shots, and of one
        return self._sums[0]

    def _padded(self, product: torch.Tensor) -> torch.Tensor:
        return F.pad(product, (0, 0, 0, -len(product) % self.fabric.world))

    def poison(self, name: str) -> None:
        for output in (self.out, self.after.normed, *self._unfused.results):
            if output is not None:
                output.fill_(torch.nan)
        self.poison_buffers()
        if self.fabric.emulates_peers:
            partials = self._own_product.to(self.out.dtype)
            in_one = self._algorithm == ONE_SHOT and name != "pipelined"
            partials = partials.repeat(self.fabric.world, 1) if in_one else self._padded(partials)
            # On the host link the fused kernel's sums land where the baselines read theirs.
            self.fabric.emulate_peers(
                self.workspace.buffer, partials.fill_(torch.nan) if name == "fused" else partials
            )
        if name == "all-reduce":
            self._unfused.multiply()

    def judge(self, name: str, returned: Any, expected: torch.Tensor) -> Finding:
        if name == "gemm":
            return self.judge_product(name, self._unfused.partial, self._own_product)
        after = PLAIN_SUM if name == "all-reduce" else self.after
        if name != "fused":
            return self._judge_outputs(name, returned, after.normed, after, lambda right: right)
        error, fault = self._judge_outputs(name, self.out, after.normed, after, lambda right: right)
        bits = [int(one.view(torch.int16).sum()) for one in (self.out, after.normed) if one is not None]
        alike = all(theirs == bits for theirs in self.fabric.bootstrap.exchange(bits, "compare its bits"))
        return error, fault or (None if alike else "fused did not give every rank the same bits")

    def _judge_outputs(
        self, name: str, out: torch.Tensor, normed: torch.Tensor | None, after: AfterSum,
        varied: Callable[[torch.Tensor], torch.Tensor],
    ) -> Finding:  # fmt: skip
        """Against the nearer of the sums, since a search may try either algorithm."""

        def against(summed: torch.Tensor) -> Finding:
            if normed is None or after.residual is None or after.norm_weight is None:
                return self.judge_product(name, out, varied(summed))
            hidden = varied(summed + after.residual)
            right = F.rms_norm(hidden, hidden.shape[1:], after.norm_weight.float(), after.eps)
            return max(self.judge_product(name, out, hidden), self.judge_product(name, normed, right), key=_error)

        return min(map(against, self._sums), key=_error)

    def _vary(self, call: int, matrix: torch.Tensor) -> torch.Tensor:
        """Rows that the ranks do not divide only change their sign."""
        return vary(call, len(matrix) if len(matrix) % self.fabric.world else self.fabric.world, matrix)

    def varied_call(self, call: int, out: torch.Tensor) -> Callable[[], object]:
        after = self.after
        if after.residual is not None:
            after = after._replace(
                residual=self._vary(call, after.residual), normed=torch.full_like(out, torch.nan)
            )
        self._varied_normed[call] = after.normed
        a = self._vary(call, self.a)
        return partial(gemm_all_reduce, a, self.weight, out, self.workspace, self.options, after)

    def judge_call(self, call: int, out: torch.Tensor, expected: torch.Tensor) -> Finding:
        return self._judge_outputs(
            "fused", out, self._varied_normed.pop(call), self.after, partial(self._vary, call)
        )


def _error(finding: Finding) -> float:
    return finding[0]
