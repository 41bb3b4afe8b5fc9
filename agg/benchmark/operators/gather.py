"""A row of the gather alone: its implementations, and what each must produce."""

import math
from collections.abc import Callable
from typing import Any

import torch

from agg.benchmark.measure.reference import differs
from agg.benchmark.measure.trial import Finding, GatheringTrial, vary
from agg.benchmark.operators.baselines import prepare_library_gather
from agg.benchmark.plan.resolve import PlannedRow
from agg.benchmark.plan.variants import VARIANTS
from agg.config.options import GatherOptions
from agg.kernels.launch import Launch
from agg.ops.gather.launch import prepare_all_gather, prepare_gather_rows
from agg.ops.gather.rules import GATHER
from agg.ops.workspace import Workspace


class GatherTrial(GatheringTrial):
    operator = GATHER

    def __init__(self, row: PlannedRow, workspace: Workspace) -> None:
        super().__init__(row, workspace)
        assert isinstance(row.options, GatherOptions)
        self.options, self.variant = row.options, VARIANTS[str(row.variant)]
        self.index = self._repeated_rows() if self.variant.repeats_rows else None
        self.out = self.empty(row.shape.m, row.shape.n) if self.variant.selects else self._buffers[0]

    def _repeated_rows(self) -> torch.Tensor:
        """Drawn with replacement, as many from every rank, and shuffled."""
        m, rows_per_rank = len(self.a), len(self.shard)
        generator = torch.Generator().manual_seed(self.fabric.rank)
        rows = torch.arange(m) // rows_per_rank * rows_per_rank + torch.randint(
            rows_per_rank, (m,), generator=generator
        )
        return rows[torch.randperm(m, generator=generator)].to(self.fabric.device)

    def prepare_copy(self) -> Launch:
        return self._prepare_copy(self.shard, self.out)

    def _prepare_copy(self, shard: torch.Tensor, out: torch.Tensor) -> Launch:
        if self.variant.selects:
            return prepare_gather_rows(shard, out, self.workspace, self.options, self.index, self.variant.columns)
        return prepare_all_gather(shard, self.workspace, self.options)

    def prepare_gather(self) -> Launch:
        """All of A, and then torch's indexing if a part is wanted."""
        gather = prepare_library_gather(self.shard, self.workspace)
        if not self.variant.selects:
            return gather
        columns, out = self.variant.columns or slice(None), self.out
        if (index := self.index) is None:
            return lambda: out.copy_(gather()[:, columns])
        return lambda: torch.index_select(gather()[:, columns], 0, index, out=out)

    def _select(self, a: torch.Tensor) -> torch.Tensor:
        return a[slice(None) if self.index is None else self.index, self.variant.columns or slice(None)]

    def draw(self) -> torch.Tensor:
        self.draw_a()
        return self._select(self.a)

    def judge(self, name: str, returned: Any, expected: torch.Tensor) -> Finding:
        if returned is None:  # agg's own calls return nothing
            returned = self.out if self.variant.selects else self.gathered
        return (math.inf, f"{name} gathered a wrong A") if differs(returned, expected) else (0.0, None)

    def varied_call(self, call: int, out: torch.Tensor) -> Callable[[], object]:
        shard = vary(call, 1, self.shard)

        def run() -> None:
            self.emulate_varied_peers(call)
            self._prepare_copy(shard, out)()
            if not self.variant.selects:
                out.copy_(self.gathered)

        return run

    def judge_call(self, call: int, out: torch.Tensor, expected: torch.Tensor) -> Finding:
        wrong = differs(out, self._select(vary(call, self.fabric.world, self.a)))
        return (math.inf, "copy gathered a wrong A") if wrong else (0.0, None)
