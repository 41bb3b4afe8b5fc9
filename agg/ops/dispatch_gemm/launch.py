"""Dispatch + grouped GEMM in one launch."""

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from agg.config.backends import SM90
from agg.config.chunks import ceil_div
from agg.config.names import ELEMENT_BYTES
from agg.config.options import LaunchOptions
from agg.kernels.launch import KernelCall, assembler, row_vectors
from agg.kernels.portable.moe import tables
from agg.kernels.portable.moe.dispatch_gemm import (
    BEFORE_SENDS,
    BEFORE_TILES,
    PER_GATHERED_TILE,
    Dispatch,
    dispatch_gemm_kernel,
)
from agg.kernels.portable.moe.send_role import PER_SEND
from agg.kernels.protocol.call import CtaRoles
from agg.kernels.protocol.instructions import LANES
from agg.ops.back_ends import Sm90Module
from agg.ops.buffer_turns import AlternatingCall, JointCall
from agg.ops.dispatch_gemm.rules import DISPATCH_GEMM
from agg.ops.experts.operands import EmulatedPeers, Tokens, check_experts, check_peers, check_tokens
from agg.ops.experts.routing import Routing
from agg.ops.operands import check_matrix
from agg.ops.parameters import trace_of

sm90 = Sm90Module("agg.ops.dispatch_gemm.sm90")
_WARP_LANES = 32


def dispatch_gemm_call(
    tokens: Tokens,
    weight: torch.Tensor,
    out: torch.Tensor,
    routing: Routing,
    options: LaunchOptions,
    trace_events: torch.Tensor | None = None,
    peers: EmulatedPeers | None = None,
    gated: bool = False,
) -> AlternatingCall:
    """Each row of `out` is a token times an expert's weightᵀ: by expert, by rank from this one on, and by token.

    A `gated` weight has each expert's gate and then its up, and `out` is silu(gate) · up. Rows that `out` has no
    room for are not stored. With `trace_events`, the launch traces itself into them.
    """
    workspace, width, matrices = routing.workspace, out.shape[-1], 1 + gated
    routing.problem(DISPATCH_GEMM, len(tokens.x), width).check(options)
    check_tokens(tokens, routing)
    check_experts("gate_up" if gated else "weight", weight, matrices * width, routing.hidden, routing)
    check_matrix("out", out, (len(out), width), workspace)
    check_peers(peers, routing)
    sm_count = routing.fabric.spec.sm_count
    dispatch = Dispatch(
        out=out, out_rows=len(out), out_vectors=row_vectors(out), group_m=options.group_m,
        chunk_rows=_chunk_rows(routing, options), report=routing.report, send_slots=_send_slots(routing, options),
    )  # fmt: skip
    block, weight = [matrices, options.block_n // matrices, options.block_k], weight.view(-1, width, routing.hidden)
    own = tables.Tokens(*tokens, per_rank=len(tokens.x))
    emulated = peers and tables.Tokens(*peers.tokens, per_rank=peers.tokens.x.shape[1])

    def for_buffer(buffer: int) -> KernelCall | JointCall:
        if options.backend == SM90:
            return sm90.sm90_call(own, emulated, weight, dispatch, routing, options, buffer, trace_events, matrices)
        return KernelCall(
            dispatch_gemm_kernel,
            sm_count,
            *workspace.wiring(buffer, routing.rows_per_rank),
            CtaRoles(comm_ctas=options.num_comm_sms, rejoin=int(options.rejoin)),
            routing.tables,
            routing.mailboxes[buffer],
            own,
            emulated,
            dispatch,
            trace_of(trace_events, sm_count),
            TensorDescriptor.from_tensor(weight, block),
            routing.constants(options, matrices=matrices),
            num_warps=options.num_warps,
            num_stages=options.num_stages,
            **assembler(options.opt_level),
        )

    return AlternatingCall(workspace.turn, for_buffer)


def _chunk_rows(routing: Routing, options: LaunchOptions) -> int:
    """Whole tokens, and a lane for the flag of each."""
    lanes = _WARP_LANES if options.backend == SM90 else LANES.value
    return min(max(1, options.chunk_kib * 1024 // (routing.hidden * ELEMENT_BYTES)), lanes)


def _send_slots(routing: Routing, options: LaunchOptions) -> int:
    chunks = ceil_div(routing.rows_per_rank, _chunk_rows(routing, options)) * (routing.fabric.world - 1)
    return chunks * PER_SEND.value


def trace_slots(routing: Routing, width: int, options: LaunchOptions, gated: bool = False) -> int:
    """The trace events that one call can leave."""
    tiles = routing.most_blocks(options) * ceil_div(width, options.block_n // (1 + gated))
    if options.backend == SM90:
        return sm90.trace_slots(tiles, routing.fabric.spec.sm_count)
    per_cta = BEFORE_SENDS.value + BEFORE_TILES.value + 1
    return per_cta * routing.fabric.spec.sm_count + _send_slots(routing, options) + tiles * PER_GATHERED_TILE.value
