"""GEMM + all-reduce on the Hopper back end."""

from dataclasses import replace

import torch

from agg.config.backends import ONE_SHOT, SM90_SPARE_WARPS, WARPS
from agg.config.chunks import ceil_div
from agg.config.exchange_layout import MOST_ROW_PARTS, PIECE_ROWS
from agg.config.options import LaunchOptions
from agg.kernels.launch import KernelCall
from agg.kernels.sm90.gemm_ar.finish_role import MOST_PARTS, Parts
from agg.kernels.sm90.gemm_ar.kernel import Queue, gemm_all_reduce_kernel
from agg.kernels.sm90.gemm_ar.last_shot import PIECE_COLUMNS
from agg.kernels.sm90.pipeline import Tiling
from agg.kernels.sm90.reduce_role import Reduce
from agg.kernels.sm90.vectors import STRIP_COLUMNS
from agg.ops import sm90
from agg.ops.gemm_ar.epilogue import AfterSum
from agg.ops.gemm_ar.shots import fits_inbox, owner_count, wiring
from agg.ops.gemm_rs.sm90 import product_of, reducing_warps, with_room_to_poll
from agg.ops.workspace import Workspace

# Of the last shot, a lane has this many loads in flight, or half beside a bias, a residual or a norm's weight.
_STEP_VECTORS = 8
# Up to this, the consumers do not rejoin: with them, the first few CTAs would take every item.
_ITEMS_PER_SPARE_WARP = 1.5


def sm90_call(
    a: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: LaunchOptions,
    buffer: int,
    trace_events: torch.Tensor | None,
    after: AfterSum,
) -> KernelCall:
    ctas, owners = workspace.fabric.spec.sm_count, owner_count(workspace, options)
    rows, tiling = ceil_div(len(a), owners), _tiling(weight, workspace, options, after)
    parts = _parts(owners * rows, len(weight), workspace, tiling)
    # A level is the rows of one group of tiles, which land together.
    level_rows = rows if tiling.shots == 1 else min(rows, ceil_div(options.group_m, owners) * options.block_m)
    reduce = _reduce(out, level_rows, workspace, options, tiling)
    level_items = reduce.strips + owners * level_rows * parts.count
    norms_from = ceil_div(rows, level_rows) * level_items
    norms = len(a) * parts.count if after.norm_weight is not None and parts.count > 1 else 0
    if options.mechanism == WARPS and norms_from <= _ITEMS_PER_SPARE_WARP * SM90_SPARE_WARPS * ctas:
        options = replace(options, rejoin=False)
        reduce = reduce._replace(warps=reducing_warps(workspace, options))
    return KernelCall(
        gemm_all_reduce_kernel,
        ctas,
        *wiring(workspace, options, buffer, out),
        product_of(owners * rows, weight, options),
        reduce,
        after.for_kernel(len(a)),
        parts,
        Queue(level_rows, level_items, norms_from, norms_from + norms),
        sm90.trace_into(trace_events, ctas),
        *sm90.tiles_and_bands(a, options),
        sm90.weight_tiles(weight, options),
        sm90.as_constants(tiling),
        **sm90.settings(options),
    )


def _tiling(weight: torch.Tensor, workspace: Workspace, options: LaunchOptions, after: AfterSum) -> Tiling:
    tiling = sm90.tiling_for(weight, options, workspace.fabric.world)
    shots, sources = (1, tiling.sources) if options.algorithm == ONE_SHOT else (2, 1)
    return with_room_to_poll(tiling)._replace(
        shots=shots,
        step_strips=max(1, _STEP_VECTORS // (2 if after.tensors else 1) // sources),
    )


def _parts(rows: int, n: int, workspace: Workspace, tiling: Tiling) -> Parts:
    """The norm's bits depend on these, so they follow from nothing in which the ranks may differ."""
    step = tiling.step_strips * STRIP_COLUMNS.value
    columns = step * ceil_div(n, step * max(1, min(MOST_PARTS, MOST_ROW_PARTS // rows)))
    return Parts(ceil_div(n, columns), columns, workspace.row_squares)


def _reduce(
    out: torch.Tensor, level_rows: int, workspace: Workspace, options: LaunchOptions, tiling: Tiling
) -> Reduce:
    """The sums of one level: strips for an inbox, and otherwise pieces."""
    height, width = PIECE_ROWS, PIECE_COLUMNS.value
    if fits_inbox(workspace, options, out):
        height, width = tiling.vectors // tiling.sources, STRIP_COLUMNS.value
    n, down = out.shape[1], 0 if tiling.shots == 1 else ceil_div(level_rows, height)
    return Reduce(
        out=out,
        n=n,
        group_strips=down,
        late_strips=0,
        strips=down * ceil_div(n, width),
        warps=reducing_warps(workspace, options),
    )
