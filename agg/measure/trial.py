"""What the sweep needs of an operator: its buffers, its implementations and the right answer."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch

from agg.fabric.control import COMPILE_GRACE_S
from agg.kernels.instructions import INTERPRETED
from agg.kernels.launch import KernelCall
from agg.measure.stopwatch import Stopwatch
from agg.ops.baselines import Unavailable
from agg.ops.workspace import Workspace
from agg.plan.options import LaunchOptions
from agg.plan.resolve import PlannedRow
from agg.records.trace import Span

# The `rel_error` of an output, infinite for NaN, and what is wrong, if anything.
Finding = tuple[float, str | None]
_ONLY_FUSED = "only for an operator whose registry entry says that it is fused"


class Trial(ABC):
    """One row's operands, on one rank. Making it and each of its methods are collective."""

    def __init__(self, row: PlannedRow, workspace: Workspace) -> None:
        self.workspace, self.fabric = workspace, workspace.fabric
        self.a = self.empty(row.shape.m, row.shape.k)  # every rank's rows: what a gather must produce
        self.shard = self.a.chunk(self.fabric.world)[self.fabric.rank]
        self.gathered = workspace.gathered(row.shape.m)
        self.impls: dict[str, Callable[[], Any]] = {}
        self.skipped: dict[str, str] = {}  # why each implementation that cannot run here does not

    def empty(self, rows: int, columns: int) -> torch.Tensor:
        return torch.empty(rows, columns, dtype=self.workspace.dtype, device=self.fabric.device)

    def make(self, makers: Mapping[str, Callable[[], Callable[[], Any]]]) -> None:
        for name, maker in makers.items():
            try:
                self.impls[name] = maker()
            except Unavailable as reason:
                self.skipped[name] = str(reason)

    def wait_for_compilers(self) -> None:
        """Call it before any new kernel runs, so that no rank spins while another compiles."""
        self.fabric.control.barrier("compile its kernels", 0 if INTERPRETED else COMPILE_GRACE_S)

    def draw_a(self) -> torch.Generator:
        """All ranks draw the same A, so each knows the right gather without trusting one.

        Returns a generator of this rank's own for the other operands.
        """
        seed = self.fabric.control.from_rank_zero(lambda: secrets.randbits(62), "draw operands")
        generator = torch.Generator(self.fabric.device)
        self.a.normal_(generator=generator.manual_seed(seed))
        self.fabric.play_peers(self.workspace.buffer, self.a)
        return generator.manual_seed(seed + 1 + self.fabric.rank)

    @abstractmethod
    def bind(self, names: tuple[str, ...]) -> None:
        """Fill `impls` and `skipped`."""

    @abstractmethod
    def draw(self) -> torch.Tensor:
        """Draw fresh operands, and return the right result for them."""

    @abstractmethod
    def poison(self) -> None:
        """Fill whatever an implementation must write with NaN."""

    @abstractmethod
    def judge(self, name: str, returned: Any, expected: torch.Tensor) -> Finding:
        """What implementation `name` has just written or returned."""

    @abstractmethod
    def call_on(self, shard: torch.Tensor, out: torch.Tensor) -> None:
        """Queue agg's own kernel on another shard and output."""

    @abstractmethod
    def judge_call(
        self, out: torch.Tensor, expected: torch.Tensor, vary: Callable[[torch.Tensor], torch.Tensor]
    ) -> Finding:
        """The output of `call_on` with `vary(a)` in place of A. `vary` moves and negates rows within shards."""

    def fused_call(self, options: LaunchOptions) -> KernelCall:
        """agg's own kernel on this trial's operands, with other options."""
        raise NotImplementedError(_ONLY_FUSED)

    def trace(self, stopwatch: Stopwatch) -> list[Span]:
        raise NotImplementedError(_ONLY_FUSED)
