"""What the sweep needs of an operator: its buffers, its implementations and the right answer."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from agg.benchmark.plan.resolve import PlannedRow
from agg.comm.bootstrap import COMPILE_GRACE_S
from agg.comm.fabric import Fabric
from agg.config.exchange_layout import BUFFERS
from agg.config.problem import Operator
from agg.errors import Unavailable
from agg.kernels.protocol.instructions import INTERPRETED
from agg.ops.workspace import TORCH_DTYPES, Launched, Workspace

# The `rel_error` of an output, infinite for NaN, and what is wrong, if anything.
Finding = tuple[float, str | None]


def preparer(impl: str) -> str:
    """The method of a trial that returns this implementation's call, or raises `Unavailable`."""
    return "prepare_" + impl.replace("-", "_")


def vary(call: int, shards: int, matrix: torch.Tensor, negate: bool = True) -> torch.Tensor:
    """Another matrix for each call: the rows rotated within each shard, and on odd calls the sign flipped."""
    bits = matrix.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[matrix.itemsize])
    rotated = bits.view(shards, -1, matrix.shape[1]).roll(call, dims=1).view(matrix.shape)
    if negate and call % 2:
        rotated ^= torch.iinfo(bits.dtype).min
    return rotated.view(matrix.dtype)


class Trial(ABC):
    """One row's operands, on one rank. Making it and each of its methods are collective."""

    operator: ClassVar[Operator]
    out: torch.Tensor

    @staticmethod
    def open_workspace(row: PlannedRow, fabric: Fabric) -> Workspace:
        return Workspace(fabric, row.shape.m, row.shape.k, TORCH_DTYPES[row.dtype])

    def __init__(self, row: PlannedRow, workspace: Workspace) -> None:
        self.workspace, self.fabric = workspace, workspace.fabric
        self.impls: dict[str, Callable[[], Any]] = {}
        self.skipped: dict[str, str] = {}  # why each implementation that cannot run here does not

    def empty(self, rows: int, columns: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(rows, columns, dtype=dtype or self.workspace.dtype, device=self.fabric.device)

    def bind(self, names: tuple[str, ...]) -> None:
        """Fill `impls` and `skipped`, each from its `prepare_` method."""
        for name in names:
            try:
                self.impls[name] = getattr(self, preparer(name))()
            except Unavailable as reason:
                self.skipped[name] = str(reason)
        self.wait_for_compilers()

    def wait_for_compilers(self) -> None:
        """Call it before any new kernel runs, so that no rank spins while another compiles."""
        self.fabric.bootstrap.barrier("compile its kernels", 0 if INTERPRETED else COMPILE_GRACE_S)

    def new_seed(self) -> int:
        """The same on all ranks, so each can draw its peers' operands and need not trust what they send."""
        return self.fabric.bootstrap.from_rank_zero(lambda: secrets.randbits(62), "draw operands")

    def fill_randomly(self, matrix: torch.Tensor, seed: int, std: float = 1.0) -> torch.Tensor:
        generator = torch.Generator(self.fabric.device).manual_seed(seed)
        if matrix.itemsize > 1:
            return matrix.normal_(std=std, generator=generator)
        for slab in matrix.split(1024):  # torch draws no FP8
            slab.copy_(torch.empty_like(slab, dtype=torch.bfloat16).normal_(std=std, generator=generator))
        return matrix

    def launched(self) -> Launched:
        """The CTAs of agg's own kernel, which must be the last that has run."""
        return self.workspace.launched()

    def poison_buffers(self) -> None:
        """These bytes are NaN in every dtype."""
        for buffer in self.workspace.buffers:
            buffer.fill_(255)

    @abstractmethod
    def draw(self) -> torch.Tensor:
        """Draw fresh operands, and return the right result for them."""

    @abstractmethod
    def poison(self, name: str) -> None:
        """Fill whatever implementation `name` must write with NaN."""

    @abstractmethod
    def judge(self, name: str, returned: Any, expected: torch.Tensor) -> Finding:
        """What implementation `name` has just written or returned."""

    @abstractmethod
    def varied_call(self, call: int, out: torch.Tensor) -> Callable[[], object]:
        """agg's own kernel on operands that `vary` has made for this call."""

    @abstractmethod
    def judge_call(self, call: int, out: torch.Tensor, expected: torch.Tensor) -> Finding:
        """The output of that call."""


class GatheringTrial(Trial):
    """Of an operator that gathers A."""

    def __init__(self, row: PlannedRow, workspace: Workspace) -> None:
        super().__init__(row, workspace)
        self.a = self.empty(row.shape.m, row.shape.k)  # every rank's rows: what a gather must produce
        self.shard = self.a.chunk(self.fabric.world)[self.fabric.rank]
        self._buffers = [workspace.gathered(row.shape.m, buffer=buffer) for buffer in range(BUFFERS)]

    @property
    def gathered(self) -> torch.Tensor:
        """Where agg's latest call left A."""
        return self._buffers[self.workspace.turn.buffer]

    def draw_a(self) -> int:
        """Returns its seed."""
        seed = self.new_seed()
        self.fabric.emulate_peers(self.workspace.buffer, self.fill_randomly(self.a, seed))
        return seed

    def poison(self, name: str) -> None:
        self.poison_buffers()
        self.out.fill_(torch.nan)

    def emulate_varied_peers(self, call: int) -> None:
        if self.fabric.emulates_peers:
            self.fabric.emulate_peers(self.workspace.buffer, vary(call, self.fabric.world, self.a))
