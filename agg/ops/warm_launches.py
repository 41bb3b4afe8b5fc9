"""Launches that are prepared ahead for every number of rows, so that a call only looks its own up."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from agg.config.chunks import ceil_div
from agg.config.exchange_layout import BUFFERS
from agg.config.problem import Problem
from agg.kernels.launch import KernelCall, Launch
from agg.kernels.template import Template
from agg.ops.buffer_turns import AlternatingCall, JointCall, Turn

# The lowest tile of the defaults. Between two multiples of it, every tile has as many row blocks.
_ROWS_ALIKE = 64

_Filled = Callable[[Sequence[torch.Tensor]], object]  # launches on these operands


class _Prepared(NamedTuple):
    launch: _Filled
    last_buffer: int


class WarmLaunches:
    """By a call's layout: its options, and all about its operands but their addresses."""

    def __init__(self, turn: Turn) -> None:
        self.is_filling = False  # a call is then added, and launches nothing
        self._turn = turn
        self._by_layout: dict[Hashable, list[_Prepared]] = {}
        self._latest: dict[Hashable, Template] = {}

    def __len__(self) -> int:
        return len(self._by_layout)

    def add(self, layout: Hashable, call: AlternatingCall, operands: Sequence[torch.Tensor]) -> Launch:
        self._by_layout[layout] = [self._prepared(call, buffer, operands) for buffer in range(BUFFERS)]
        return lambda: None

    def _prepared(self, call: AlternatingCall, buffer: int, operands: Sequence[torch.Tensor]) -> _Prepared:
        made, last_buffer = call.for_buffer(buffer), call.last_buffer(buffer)
        if not isinstance(made, JointCall):
            return _Prepared(self._filled(made, buffer, operands), last_buffer)
        parts, arrange = [self._filled(kernel, buffer, operands) for kernel in made.kernels], made.arrange
        return _Prepared(lambda given: arrange(*[partial(part, given) for part in parts])(), last_buffer)

    def _filled(self, call: KernelCall, buffer: int, operands: Sequence[torch.Tensor]) -> _Filled:
        """Neighbouring numbers of rows share a template, until their options need another binary."""
        template, key = Template(call, operands), (id(call.kernel), buffer)
        if key not in self._latest or self._latest[key].fixed != template.fixed:
            template.load(call, operands)
            self._latest[key] = template
        return partial(self._latest[key].launch, template.sizes)

    def find(self, layout: Hashable, operands: Sequence[torch.Tensor]) -> Launch | None:
        """The next call's launch."""
        if not (found := self._by_layout.get(layout)):
            return None
        turn = self._turn
        filled, last_buffer = found[turn.buffer ^ 1]

        def launch() -> None:
            turn.buffer = last_buffer
            filled(operands)

        return launch


def rounded_up(problem: Problem, max_rows: int) -> Problem:
    """The problem whose options this one takes. Choosing them for every M would take minutes."""
    m, world = problem.shape.m, problem.world
    m = 1 << (m - 1).bit_length() if m < _ROWS_ALIKE else ceil_div(m, _ROWS_ALIKE) * _ROWS_ALIKE
    multiple = problem.operator.row_multiple(world)
    m = min(ceil_div(m, multiple) * multiple, max_rows // world * world)
    return problem._replace(shape=problem.shape._replace(m=m))
