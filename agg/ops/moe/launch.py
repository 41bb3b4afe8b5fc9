"""A whole layer of experts in two launches: dispatch, gate, up and SiLU; then down and combine."""

from dataclasses import replace
from typing import Any

import torch

from agg.config.options import LaunchOptions
from agg.config.problem import choose_options
from agg.config.tiles import LEAST_SCATTER_EDGE
from agg.kernels.launch import Launch
from agg.ops.buffer_turns import AlternatingCall
from agg.ops.dispatch_gemm import launch as dispatch
from agg.ops.experts.operands import EmulatedPeers, Tokens
from agg.ops.experts.routing import Routing
from agg.ops.gemm_combine import launch as combine
from agg.ops.gemm_combine.rules import GEMM_COMBINE


class LayerCall(AlternatingCall):
    """Two calls, the second in the other buffer."""

    def __init__(self, first: AlternatingCall, second: AlternatingCall) -> None:
        self._first, self._second = first, second

    def compile(self) -> Any:
        """Both. Returns the first's kernel, whose options are the layer's."""
        self._second.compile()
        return self._first.compile()

    def bind(self) -> Launch:
        return _in_order(self._first.bind(), self._second.bind())

    def bind_to(self, buffer: int) -> Launch:
        return _in_order(self._first.bind_to(buffer), self._second.bind_to(buffer ^ 1))


def _in_order(first: Launch, second: Launch) -> Launch:
    def both() -> None:
        first()
        second()

    return both


def moe_call(
    tokens: Tokens,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    out: torch.Tensor,
    routing: Routing,
    options: LaunchOptions,
    trace_events: torch.Tensor | None = None,
    peers: EmulatedPeers | None = None,
) -> AlternatingCall:
    """`options` are the dispatch's. With `trace_events`, both launches trace themselves into them."""
    width = down.shape[-1]
    rows, split = routing.activations(width), dispatch.trace_slots(routing, width, options, gated=True)
    first, second = (None, None) if trace_events is None else (trace_events[:split], trace_events[split:])
    return LayerCall(
        dispatch.dispatch_gemm_call(tokens, gate_up, rows, routing, options, first, peers, gated=True),
        combine.gemm_combine_call(
            rows, down, out, routing, _combine_options(routing, len(out), width), second, peers
        ),
    )


def _combine_options(routing: Routing, tokens: int, width: int) -> LaunchOptions:
    return choose_options(routing.problem(GEMM_COMBINE, tokens, width), {}, None)[0]


def trace_slots(routing: Routing, width: int, options: LaunchOptions) -> int:
    """The trace events that one call can leave, whichever tile its combine has."""
    smallest = replace(options, block_m=LEAST_SCATTER_EDGE, block_n=LEAST_SCATTER_EDGE)
    return dispatch.trace_slots(routing, width, options, gated=True) + combine.trace_slots(routing, width, smallest)
