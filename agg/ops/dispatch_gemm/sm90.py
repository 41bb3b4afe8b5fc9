"""Dispatch + grouped GEMM on the Hopper back end, whose routing is a portable launch before it."""

import torch
from triton.experimental.gluon import language as gl

from agg.config.options import LaunchOptions
from agg.kernels.launch import KernelCall, in_order
from agg.kernels.portable.moe.dispatch_gemm import Dispatch, route_kernel
from agg.kernels.portable.moe.tables import Tokens
from agg.kernels.sm90.moe.dispatch_gemm import dispatch_gemm_kernel
from agg.kernels.sm90.moe.signals import Lineup
from agg.ops import sm90
from agg.ops.buffer_turns import JointCall
from agg.ops.experts.routing import Routing
from agg.ops.parameters import trace_of

_ROUTING_WARPS = 8
_ROUTING_EVENTS = 2  # per CTA


def sm90_call(
    own: Tokens,
    emulated: Tokens | None,
    weight: torch.Tensor,
    dispatch: Dispatch,
    routing: Routing,
    options: LaunchOptions,
    buffer: int,
    trace_events: torch.Tensor | None,
    matrices: int,
) -> JointCall:
    """`weight` has one matrix after another, and so many `matrices` for each expert."""
    ctas, wiring = routing.fabric.spec.sm_count, routing.workspace.wiring(buffer, routing.rows_per_rank)
    split = ctas * _ROUTING_EVENTS
    before, after = (None, None) if trace_events is None else (trace_events[:split], trace_events[split:])
    route = KernelCall(
        route_kernel,
        ctas,
        *wiring,
        routing.tables,
        routing.mailboxes[buffer],
        own,
        emulated,
        dispatch,
        trace_of(before, ctas),
        routing.constants(options)._replace(block_m=0, block_n=0, block_k=0, warps=_ROUTING_WARPS),
        num_warps=_ROUTING_WARPS,
    )
    multiply = KernelCall(
        dispatch_gemm_kernel,
        ctas,
        *wiring,
        routing.tables,
        own.x,
        emulated,
        dispatch,
        Lineup(routing.token_rows, routing.row_flags),
        sm90.trace_into(after, ctas),
        *sm90.tiles_and_bands(routing.token_rows, options),
        sm90.tiles_of(weight, matrices, options.block_n // matrices, options.block_k),
        gl.constexpr(routing.expert_lanes),
        sm90.as_constants(sm90.tiling_for(weight, options)),
        **sm90.settings(options),
    )
    return JointCall((route, multiply), in_order)


def trace_slots(tiles: int, ctas: int) -> int:
    """A CTA has two events for a tile. One that gets over twice its share of the most `tiles` drops the rest."""
    return ctas * (_ROUTING_EVENTS + 2 + 4 * (tiles // ctas + 1))
