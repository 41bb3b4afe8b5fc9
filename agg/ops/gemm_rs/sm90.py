"""GEMM + reduce-scatter on the Hopper back end."""

import torch

from agg.config.backends import SM90_CONSUMER_WARPS, SM90_SPARE_WARPS
from agg.config.chunks import ceil_div
from agg.config.options import LaunchOptions
from agg.kernels.launch import KernelCall
from agg.kernels.sm90.gemm_rs import Product, gemm_reduce_scatter_kernel
from agg.kernels.sm90.pipeline import Tiling
from agg.kernels.sm90.reduce_role import Reduce
from agg.kernels.sm90.vectors import STRIP_COLUMNS
from agg.ops import sm90
from agg.ops.operands import Scales
from agg.ops.workspace import Workspace

# It multiplies, then adds, and ends.
EVENTS_PER_CTA = 3


def sm90_call(
    a: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: LaunchOptions,
    buffer: int,
    trace_events: torch.Tensor | None,
    scales: Scales | None,
) -> KernelCall:
    ctas, tiling = workspace.fabric.spec.sm_count, sm90.tiling_for(weight, options, workspace.fabric.world)
    if inbox := bool(options.flags_in_data):
        tiling = with_room_to_poll(tiling)._replace(inbox=True)
    return KernelCall(
        gemm_reduce_scatter_kernel,
        ctas,
        *workspace.wiring(buffer, len(out), scatters=True, inbox=inbox),
        product_of(len(a), weight, options, scales),
        _reduce(out, workspace, options, tiling),
        sm90.trace_into(trace_events, ctas),
        *sm90.tiles_and_bands(a, options),
        sm90.weight_tiles(weight, options),
        sm90.as_constants(tiling),
        **sm90.settings(options),
    )


def with_room_to_poll(tiling: Tiling) -> Tiling:
    """A warp that polls an inbox keeps each load's address too. The largest FP8 sums have no registers to give."""
    if tiling.promotes and tiling.block_n == 256:
        return tiling
    return tiling._replace(consumer_registers=176, spare_registers=152)


def product_of(m: int, weight: torch.Tensor, options: LaunchOptions, scales: Scales | None = None) -> Product:
    n, k = weight.shape
    return Product(
        steps=ceil_div(k, options.block_k),
        tiles=ceil_div(m, options.block_m) * ceil_div(n, options.block_n),
        group_m=options.group_m,
        comm_ctas=options.roles().comm_ctas,
        rejoin=int(options.rejoin),
        scales=scales and sm90.scales_of(*scales),
    )


def reducing_warps(workspace: Workspace, options: LaunchOptions) -> int:
    ctas, reducing_ctas = workspace.fabric.spec.sm_count, options.roles().comm_ctas
    rejoining_ctas = ctas if options.rejoin else reducing_ctas
    return (reducing_ctas or ctas) * SM90_SPARE_WARPS + rejoining_ctas * SM90_CONSUMER_WARPS


def _reduce(out: torch.Tensor, workspace: Workspace, options: LaunchOptions, tiling: Tiling) -> Reduce:
    (rows, n), world, strip_rows = out.shape, workspace.fabric.world, tiling.vectors // tiling.sources
    return Reduce(
        out=out,
        n=n,
        group_strips=ceil_div(options.group_m, world) * options.block_m // strip_rows,
        late_strips=options.block_m // strip_rows if rows > options.block_m and rows % options.block_m else 0,
        strips=ceil_div(rows, strip_rows) * ceil_div(n, STRIP_COLUMNS.value),
        warps=reducing_warps(workspace, options),
    )
