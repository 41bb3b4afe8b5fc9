"""A whole layer of experts in two launches: dispatch, gate, up and SiLU; then down and combine."""

import warnings
from dataclasses import replace
from typing import Any

import torch

from agg.comm.bootstrap import COMPILE_GRACE_S
from agg.comm.out_of_memory import sharing_lack_of_memory
from agg.config.experts import Experts
from agg.config.options import LaunchOptions
from agg.config.problem import Problem, choose_options
from agg.config.shape import Shape
from agg.config.tiles import LEAST_SCATTER_EDGE
from agg.config.tuning_cache import look_up
from agg.kernels.launch import Launch
from agg.ops.buffer_turns import AlternatingCall
from agg.ops.dispatch_gemm import launch as dispatch
from agg.ops.experts.operands import EmulatedPeers, Tokens
from agg.ops.experts.routing import Routing, routing_of
from agg.ops.gemm_combine import launch as combine
from agg.ops.gemm_combine.rules import GEMM_COMBINE
from agg.ops.moe.rules import MOE
from agg.ops.workspace import Workspace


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


def prepare_moe(
    tokens: Tokens, gate_up: torch.Tensor, down: torch.Tensor, out: torch.Tensor, workspace: Workspace
) -> Launch:
    """The next call's launch, with tuned or default options.

    The hosts meet on a layer's first call, and never for a new number of tokens, which only one rank may have.
    """
    workspace.check()
    buffer, operands = workspace.turn.buffer ^ 1, (*tokens, gate_up, down, out)
    key = (buffer, MOE.name, *[(one.data_ptr(), one.shape, one.stride(), one.dtype) for one in operands])
    if launch := workspace.launches.get(key):
        return launch
    (own_experts, hidden, width), bootstrap = down.shape, workspace.fabric.bootstrap
    experts = Experts(own_experts * workspace.fabric.world, tokens.expert_ids.shape[1])

    def bind() -> Launch:
        routing = routing_of(workspace, experts, hidden)
        options = _options(routing.problem(MOE, len(out), width), workspace)
        return moe_call(tokens, gate_up, down, out, routing, options).bind_to(buffer)

    if (layer := (MOE.name, experts, hidden, width)) in workspace.agreed:
        return workspace.remember(key, bind())
    sizes = {"the experts": experts.total, "top_k": experts.top_k, "their width": width, "hidden": hidden}
    bootstrap.require_same({"the operator": MOE.name, **sizes}, "calls")
    workspace.problem(MOE, Shape(len(out), width, hidden)).check_supported()
    with torch.device("cpu"), torch.inference_mode(False):
        routing = routing_of(workspace, experts, hidden)
    with sharing_lack_of_memory(bootstrap), bootstrap.together("compile its kernels", COMPILE_GRACE_S):
        launch = bind()
    workspace.agreed[layer] = _options(routing.problem(MOE, len(out), width), workspace)
    return workspace.remember(key, launch)


def _options(problem: Problem, workspace: Workspace) -> LaunchOptions:
    """Each rank has its own, since no flag or address depends on them."""
    if problem not in workspace.agreed:
        workspace.agreed[problem] = choose_options(problem, {}, look_up(problem, warnings.warn))[0]
    return workspace.agreed[problem]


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
    smallest = replace(options, block_m=LEAST_SCATTER_EDGE, block_n=LEAST_SCATTER_EDGE, num_warps=4)
    return dispatch.trace_slots(routing, width, options, gated=True) + combine.trace_slots(routing, width, smallest)
