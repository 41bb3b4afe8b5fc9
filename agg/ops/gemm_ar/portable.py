"""GEMM + all-reduce on the portable back end."""

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from agg.config.backends import ONE_SHOT
from agg.config.chunks import ceil_div
from agg.config.exchange_layout import PIECE_ROWS
from agg.config.options import LaunchOptions
from agg.kernels.launch import KernelCall, assembler, row_vectors
from agg.kernels.portable.gemm_ar.kernel import gemm_all_reduce_kernel
from agg.kernels.portable.gemm_ar.two_shot import PER_ITEM, STAGE_ELEMENTS, STRIP_COLUMNS
from agg.kernels.portable.gemm_rs import Grid
from agg.kernels.portable.reduce_role import Sums, load_stages
from agg.kernels.protocol.call import CtaRoles
from agg.kernels.protocol.trace_events import PER_PARTIAL, PER_STRIP
from agg.ops.gemm_ar.epilogue import AfterSum
from agg.ops.gemm_ar.shots import owner_count, wiring
from agg.ops.parameters import trace_of
from agg.ops.portable import gemm_constants, weight_tiles
from agg.ops.workspace import Workspace


def _level_rows(options: LaunchOptions) -> int:
    """A strip takes the registers of half a tile."""
    if options.algorithm == ONE_SHOT:
        return 0
    return max(PIECE_ROWS, options.block_m * options.block_n // 2 // STRIP_COLUMNS.value)


def portable_call(
    a: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: LaunchOptions,
    buffer: int,
    trace_events: torch.Tensor | None,
    after: AfterSum,
) -> KernelCall:
    fabric, owners = workspace.fabric, owner_count(workspace, options)
    rows = ceil_div(len(a), owners)
    grid = Grid(
        blocks=ceil_div(owners * rows, options.block_m),
        columns=ceil_div(len(weight), options.block_n),
        group=max(1, options.group_m // owners),
        k=a.shape[1],
    )
    stages = load_stages(STAGE_ELEMENTS, fabric.spec)
    constants = gemm_constants(weight, workspace, options, load_stages=stages, level_rows=_level_rows(options))
    return KernelCall(
        gemm_all_reduce_kernel,
        fabric.spec.sm_count,
        *wiring(workspace, options, buffer, out),
        CtaRoles(comm_ctas=options.num_comm_sms, rejoin=int(options.rejoin)),
        grid,
        Sums(sources=None, world=fabric.world, out=out, rows=rows, n_vectors=row_vectors(out)),
        after.for_kernel(len(a)),
        trace_of(trace_events, fabric.spec.sm_count),
        TensorDescriptor.from_tensor(a, [options.block_m, options.block_k]),
        weight_tiles(weight, constants),
        constants,
        num_warps=options.num_warps,
        num_stages=options.num_stages,
        **assembler(options.opt_level),
    )


def trace_slots(out: torch.Tensor, workspace: Workspace, options: LaunchOptions) -> int:
    (m, n), owners, height = out.shape, owner_count(workspace, options), _level_rows(options)
    rows = ceil_div(m, owners)
    tiles = ceil_div(owners * rows, options.block_m) * ceil_div(n, options.block_n)
    reducing = m * PER_STRIP.value
    if height:
        per_level = ceil_div(n, STRIP_COLUMNS.value) + owners * height // PIECE_ROWS
        reducing = ceil_div(rows, height) * per_level * PER_ITEM.value
    return 2 * workspace.fabric.spec.sm_count + tiles * PER_PARTIAL.value + reducing
