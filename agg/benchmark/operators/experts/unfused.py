"""A layer of experts as separate kernels: permute, all-to-all and a grouped GEMM, and the same way back.

The indices and counts are worked out beforehand, so no step waits for the host. A token crosses to a rank once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from agg.benchmark.operators.baselines import multiply
from agg.benchmark.operators.experts.all_to_all import AllToAll
from agg.benchmark.operators.experts.row_kernels import activate, sum_rows
from agg.benchmark.plan.experts.load import reach
from agg.comm.fabric import Fabric
from agg.comm.probe import fastest
from agg.config.problem import ALL_TO_ALL
from agg.errors import Unavailable
from agg.ops.workspace import Workspace

Function = Callable[[torch.Tensor], torch.Tensor]
# Elsewhere `torch._grouped_mm` reads its offsets back to the host, and then loops over the experts.
_GROUPED_ARCHS, _MOST_GROUPS = (9, 10), 1023
# A timed call is queued whole before it starts, so both its loops must fit in the driver's launch queue.
_MOST_QUEUED = 256


class Step(NamedTuple):
    run: Function  # takes the result of the step before
    impl: str | None = None  # the implementation that times it alone,
    source: torch.Tensor | None = None  # on this input


def run_steps(steps: Sequence[Step], rows: torch.Tensor) -> torch.Tensor:
    for step in steps:
        rows = step.run(rows)
    return rows


class Unfused:
    """One rank's steps for `ids`, which are every rank's. Making them is collective."""

    def __init__(self, ids: np.ndarray, experts: int, workspace: Workspace) -> None:
        fabric = self._fabric = workspace.fabric
        rank, world, own_experts = fabric.rank, fabric.world, experts // fabric.world
        self._workspace, (m, top_k) = workspace, ids.shape
        reached = reach(ids, experts, world).reshape(world, -1, world)
        self._counts, self._reached = reached.sum(1), reached[rank]
        self._link_rows = int(self._counts[:, rank].sum() - self._counts[rank, rank])
        # The rows as the fused kernels order them: by expert, and then by token from this rank's first.
        choices = np.roll(np.arange(m * top_k), -rank * (m // world) * top_k)
        choices = choices[ids.ravel()[choices] // own_experts == rank]
        self._choices = choices[ids.ravel()[choices].argsort(kind="stable")]
        self._rows_by_expert = np.bincount(ids.ravel()[choices] % own_experts, minlength=own_experts).tolist()
        self._arriving, self._top_k = np.flatnonzero(reached[:, :, rank]), top_k
        self.rows = len(choices)
        # The tokens of all ranks that reach this one; and its own, counted through the ranks that they reach.
        self.arriving, self.leaving = self._index(self._arriving), self._index(np.flatnonzero(self._reached.T))
        self.outward, self.back = (
            AllToAll(counts, self._link_rows, buffer, workspace)
            for buffer, counts in enumerate((self._counts, self._counts.T))
        )
        self._scales = torch.zeros(self.rows, device=fabric.device)

    def _index(self, places: np.ndarray) -> torch.Tensor:
        return torch.tensor(places, dtype=torch.int64, device=self._fabric.device)

    def _empty(self, rows: int, columns: int) -> torch.Tensor:
        return torch.zeros(rows, columns, dtype=self._workspace.dtype, device=self._fabric.device)

    def refill(self, x: torch.Tensor, expert_weights: torch.Tensor, returned: torch.Tensor) -> None:
        """With every rank's tokens and router's weights, and what emulated peers send back."""
        self._scales.copy_(expert_weights.flatten()[self._index(self._choices)])
        if self._fabric.emulates_peers:
            self.outward.emulated.copy_(x[self.arriving])
            self.back.emulated.copy_(returned[self.leaving])

    def dispatch(self, weight: torch.Tensor, activated: torch.Tensor | None) -> list[Step]:
        """From this rank's tokens to its experts' rows. If the weight is gate and up, they end in `activated`."""
        permuted = self._empty(self.rows, self._workspace.k)
        to_ranks = self.leaving % len(self._reached)
        to_experts = self._index(self._arriving.searchsorted(self._choices // self._top_k))
        steps = [
            Step(lambda x: torch.index_select(x, 0, to_ranks, out=self.outward.sent)),
            Step(self.outward, ALL_TO_ALL, self.outward.sent),
            Step(lambda rows: torch.index_select(rows, 0, to_experts, out=permuted)),
            Step(prepare_grouped_gemm(permuted, weight, self._rows_by_expert, self._fabric), "gemm", permuted),
        ]
        if activated is None:
            return steps
        return [*steps, _compiled(partial(activate, activated), self._empty(self.rows, weight.shape[1]))]

    def combine(self, a: torch.Tensor, weight: torch.Tensor) -> list[Step]:
        """From the rows in `a` to this rank's tokens. Each rank adds up a token's rows before it sends them."""
        rows = np.full((self._reached.shape[0] * self._fabric.world, self._top_k), -1)
        rows.ravel()[self._choices] = np.arange(self.rows)
        sums = np.where(self._reached.T, self._reached.T.cumsum().reshape(self._fabric.world, -1) - 1, -1).T
        ones = torch.ones(len(self.back.received), device=self._fabric.device)
        out = self._empty(len(sums), self._workspace.k)
        by_token = partial(sum_rows, self._index(_packed(rows[self._arriving])), self._scales, self.back.sent)
        return [
            Step(prepare_grouped_gemm(a, weight, self._rows_by_expert, self._fabric), "gemm", a),
            _compiled(by_token, self._empty(self.rows, self._workspace.k)),
            Step(self.back, ALL_TO_ALL, self.back.sent),
            _compiled(partial(sum_rows, self._index(_packed(sums)), ones, out), self.back.received),
        ]


def _packed(places: np.ndarray) -> np.ndarray:
    """Without the columns that no row needs."""
    return np.ascontiguousarray(-np.sort(-places)[:, : (places >= 0).sum(1).max(initial=1)])


def _compiled(run: Function, example: torch.Tensor) -> Step:
    """Before any rank waits for this one."""
    run(example)
    return Step(run)


def prepare_grouped_gemm(a: torch.Tensor, weight: torch.Tensor, counts: list[int], fabric: Fabric) -> Function:
    """`torch._grouped_mm`, or cuBLAS for each expert where that is faster. Collective."""
    out = a.new_empty(len(a), weight.shape[1])
    products = [each for each in zip(a.split(counts), weight, out.split(counts), strict=True) if len(each[0])]
    ends = torch.tensor(np.cumsum(counts), dtype=torch.int32, device=a.device)

    def one_by_one() -> torch.Tensor:
        for operands in products:
            multiply(*operands)
        return out

    def grouped() -> torch.Tensor:
        return torch._grouped_mm(a, weight.mT, ends) if len(a) else out

    has_kernel = (
        a.dtype == torch.bfloat16 and fabric.spec.arch // 10 in _GROUPED_ARCHS and len(counts) <= _MOST_GROUPS
    )
    ways = [way for way, can in ((grouped, has_kernel), (one_by_one, len(counts) <= _MOST_QUEUED)) if can]
    if not ways:
        raise Unavailable(f"torch has no grouped GEMM here, and {len(counts)} experts are too many for a loop")
    chosen = fastest(ways, fabric)
    return lambda _: chosen()
