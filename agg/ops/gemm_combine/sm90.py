"""Grouped GEMM + combine on the Hopper back end."""

import torch
from triton.experimental.gluon import language as gl

from agg.config.chunks import ceil_div
from agg.config.options import LaunchOptions
from agg.config.tiles import MAX_SPLIT_PARTS
from agg.kernels.launch import KernelCall
from agg.kernels.portable.moe.sum_role import Combine
from agg.kernels.sm90.moe.gemm_combine import gemm_combine_kernel
from agg.kernels.sm90.moe.last_wave import LastWave
from agg.ops import sm90
from agg.ops.experts.routing import Routing

# The spare warps keep a token's sums beside their loads.
_CONSUMER_REGISTERS, _SPARE_REGISTERS = 176, 152


def sm90_call(
    a: torch.Tensor,
    weight: torch.Tensor,
    combine: Combine,
    routing: Routing,
    options: LaunchOptions,
    buffer: int,
    trace_events: torch.Tensor | None,
) -> KernelCall:
    """`weight` has the experts' rows one after another."""
    ctas, tiling = routing.fabric.spec.sm_count, sm90.tiling_for(weight, options)
    return KernelCall(
        gemm_combine_kernel,
        ctas,
        *routing.workspace.wiring(buffer, routing.rows_per_rank),
        routing.tables,
        combine,
        routing.experts.top_k,
        int(options.rejoin),
        _last_wave(combine, routing, options),
        sm90.trace_into(trace_events, ctas),
        *sm90.tiles_and_bands(a, options),
        sm90.weight_tiles(weight, options),
        gl.constexpr(routing.expert_lanes),
        sm90.as_constants(
            tiling._replace(consumer_registers=_CONSUMER_REGISTERS, spare_registers=_SPARE_REGISTERS)
        ),
        **sm90.settings(options),
    )


def _last_wave(combine: Combine, routing: Routing, options: LaunchOptions) -> LastWave:
    workspace = routing.workspace
    return LastWave(
        most_parts=min(options.split_parts, ceil_div(combine.width, options.block_k)),
        room=min(routing.fabric.spec.sm_count, MAX_SPLIT_PARTS, workspace.room_for_parts(options)),
        sums=workspace.partial_sums,
    )
