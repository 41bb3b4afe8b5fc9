"""Grouped GEMM + combine in one launch."""

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from agg.config.backends import SM90
from agg.config.chunks import ceil_div
from agg.config.experts import PANEL_COLUMNS
from agg.config.options import LaunchOptions
from agg.kernels.launch import KernelCall, assembler
from agg.kernels.portable.moe.gemm_combine import gemm_combine_kernel
from agg.kernels.portable.moe.sum_role import PER_SUM, SUM_ROWS, WARP_COLUMNS, Combine
from agg.kernels.portable.reduce_role import load_stages
from agg.kernels.protocol.call import CtaRoles
from agg.kernels.protocol.trace_events import PER_PARTIAL
from agg.ops.back_ends import Sm90Module
from agg.ops.buffer_turns import AlternatingCall
from agg.ops.experts.operands import EmulatedPeers, check_experts, check_peers, check_rows
from agg.ops.experts.routing import Routing
from agg.ops.gemm_combine.rules import GEMM_COMBINE
from agg.ops.operands import check_matrix
from agg.ops.parameters import trace_of

sm90 = Sm90Module("agg.ops.gemm_combine.sm90")
# It multiplies, then adds, and ends.
_SM90_EVENTS_PER_CTA = 3


def gemm_combine_call(
    a: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    routing: Routing,
    options: LaunchOptions,
    trace_events: torch.Tensor | None = None,
    peers: EmulatedPeers | None = None,
) -> AlternatingCall:
    """`a` has the rows of the latest dispatch on `routing`, and `out` one for each token that this rank gave it.

    That is the sum, by the router's weights, of the token's rows on all ranks times their experts' weightᵀ.
    With `trace_events`, the launch traces itself into them.
    """
    workspace, width, spec = routing.workspace, a.shape[-1], routing.fabric.spec
    routing.problem(GEMM_COMBINE, len(out), width).check(options)
    check_matrix("a", a, (len(a), width), workspace)
    check_experts("down", weight, routing.hidden, width, routing)
    check_rows("out", out, routing)
    check_peers(peers, routing)
    combine = Combine(out, len(out), width, options.group_m, routing.token_rows, peers.returned if peers else None)

    def for_buffer(buffer: int) -> KernelCall:
        if options.backend == SM90:
            return sm90.sm90_call(a, weight.flatten(0, 1), combine, routing, options, buffer, trace_events)
        return KernelCall(
            gemm_combine_kernel,
            spec.sm_count,
            *workspace.wiring(buffer, routing.rows_per_rank),
            CtaRoles(comm_ctas=options.num_comm_sms, rejoin=int(options.rejoin)),
            routing.tables,
            combine,
            trace_of(trace_events, spec.sm_count),
            TensorDescriptor.from_tensor(a, [options.block_m, options.block_k]),
            TensorDescriptor.from_tensor(weight.flatten(0, 1), [options.block_n, options.block_k]),
            routing.constants(options, load_stages=load_stages(SUM_ROWS.value * _step_columns(options), spec)),
            num_warps=options.num_warps,
            num_stages=options.num_stages,
            **assembler(options.opt_level),
        )

    return AlternatingCall(workspace.turn, for_buffer)


def _step_columns(options: LaunchOptions) -> int:
    return options.num_warps * WARP_COLUMNS.value


def trace_slots(routing: Routing, width: int, options: LaunchOptions) -> int:
    """The trace events that one call can leave."""
    if options.backend == SM90:
        return _SM90_EVENTS_PER_CTA * routing.fabric.spec.sm_count
    tiles = routing.most_blocks(options) * ceil_div(routing.hidden, options.block_n)
    strips = ceil_div(routing.rows_per_rank, SUM_ROWS.value)
    sums = routing.panels * strips * (routing.fabric.world + PANEL_COLUMNS // _step_columns(options))
    return 2 * routing.fabric.spec.sm_count + tiles * PER_PARTIAL.value + sums * PER_SUM.value
