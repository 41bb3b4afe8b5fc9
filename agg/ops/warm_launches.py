"""Launches that are prepared ahead for every number of rows, so that a call only looks its own up."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from agg.config.chunks import ceil_div
from agg.config.exchange_layout import BUFFERS
from agg.config.problem import Problem
from agg.kernels.launch import Launch
from agg.kernels.template import Template
from agg.ops.buffer_turns import AlternatingCall, Turn

# The lowest tile of the defaults. Between two multiples of it, every tile has as many row blocks.
_ROWS_ALIKE = 64


class _Prepared(NamedTuple):
    template: Template
    sizes: Sequence[int]
    last_buffer: int


class WarmLaunches:
    """By a call's layout: its options, and all about its operands but their addresses."""

    def __init__(self, turn: Turn) -> None:
        self.is_filling = False  # a call is then added, and launches nothing
        self._turn = turn
        self._by_layout: dict[Hashable, list[_Prepared]] = {}
        self._latest: dict[int, Template] = {}

    def __len__(self) -> int:
        return len(self._by_layout)

    def add(self, layout: Hashable, call: AlternatingCall, operands: Sequence[torch.Tensor]) -> Launch:
        self._by_layout[layout] = [self._prepared(call, buffer, operands) for buffer in range(BUFFERS)]
        return lambda: None

    def _prepared(self, call: AlternatingCall, buffer: int, operands: Sequence[torch.Tensor]) -> _Prepared:
        """Neighbouring numbers of rows share a template, until their options need another binary."""
        kernel_call = call.for_buffer(buffer)
        template = Template(kernel_call, operands)
        if buffer not in self._latest or self._latest[buffer].fixed != template.fixed:
            template.load(kernel_call, operands)
            self._latest[buffer] = template
        return _Prepared(self._latest[buffer], template.sizes, call.last_buffer(buffer))

    def find(self, layout: Hashable, operands: Sequence[torch.Tensor]) -> Launch | None:
        """The next call's launch."""
        if not (found := self._by_layout.get(layout)):
            return None
        turn = self._turn
        template, sizes, last_buffer = found[turn.buffer ^ 1]

        def launch() -> None:
            turn.buffer = last_buffer
            template.launch(sizes, operands)

        return launch


def rounded_up(problem: Problem, max_rows: int) -> Problem:
    """The problem whose options this one takes. Choosing them for every M would take minutes."""
    m, world = problem.shape.m, problem.world
    m = 1 << (m - 1).bit_length() if m < _ROWS_ALIKE else ceil_div(m, _ROWS_ALIKE) * _ROWS_ALIKE
    multiple = problem.operator.row_multiple(world)
    m = min(ceil_div(m, multiple) * multiple, max_rows // world * world)
    return problem._replace(shape=problem.shape._replace(m=m))
