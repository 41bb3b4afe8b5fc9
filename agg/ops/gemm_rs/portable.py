"""GEMM + reduce-scatter on the portable back end."""

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from agg.config.chunks import ceil_div
from agg.config.options import LaunchOptions
from agg.kernels.launch import KernelCall, assembler, row_vectors
from agg.kernels.portable.gemm_rs import Grid, gemm_reduce_scatter_kernel
from agg.kernels.portable.reduce_role import STRIPS, Sums, load_stages
from agg.kernels.protocol.call import CtaRoles
from agg.kernels.protocol.trace_events import PER_PARTIAL, PER_STRIP
from agg.ops.operands import Scales
from agg.ops.parameters import trace_of
from agg.ops.portable import gemm_constants, scales_of, weight_tiles
from agg.ops.workspace import Workspace


def portable_call(
    a: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: LaunchOptions,
    buffer: int,
    trace_events: torch.Tensor | None,
    scales: Scales | None,
) -> KernelCall:
    fabric, inbox = workspace.fabric, bool(options.flags_in_data)
    grid = Grid(
        blocks=ceil_div(len(a), options.block_m),
        columns=ceil_div(len(weight), options.block_n),
        group=max(1, options.group_m // fabric.world),
        k=a.shape[1],
    )
    stages = load_stages(options.block_m * options.block_n // STRIPS.value, fabric.spec)
    constants = gemm_constants(weight, workspace, options, load_stages=stages, inbox=inbox)
    return KernelCall(
        gemm_reduce_scatter_kernel,
        fabric.spec.sm_count,
        *workspace.wiring(buffer, len(out), scatters=True, inbox=inbox),
        CtaRoles(comm_ctas=options.num_comm_sms, rejoin=int(options.rejoin)),
        grid,
        Sums(sources=None, world=fabric.world, out=out, rows=len(out), n_vectors=row_vectors(out)),
        scales_of(scales),
        trace_of(trace_events, fabric.spec.sm_count),
        TensorDescriptor.from_tensor(a, [options.block_m, options.block_k]),
        weight_tiles(weight, constants),
        constants,
        num_warps=options.num_warps,
        num_stages=options.num_stages,
        **assembler(options.opt_level),
    )


def trace_slots(out: torch.Tensor, workspace: Workspace, options: LaunchOptions) -> int:
    """The trace events that one call can leave."""
    fabric, columns = workspace.fabric, ceil_div(out.shape[1], options.block_n)
    tiles = ceil_div(fabric.world * len(out), options.block_m) * columns
    strips = ceil_div(len(out), options.block_m // STRIPS.value) * columns
    return 2 * fabric.spec.sm_count + tiles * PER_PARTIAL.value + strips * PER_STRIP.value
