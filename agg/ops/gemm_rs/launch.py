"""GEMM + reduce-scatter in one launch."""

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from agg.config.chunks import ceil_div
from agg.config.options import LaunchOptions
from agg.config.problem import Problem
from agg.config.shape import Shape
from agg.errors import BadInput
from agg.kernels.launch import KernelCall, Launch, assembler, constants_for, row_vectors, words
from agg.kernels.portable.gemm_rs import Grid, gemm_reduce_scatter_kernel
from agg.kernels.portable.reduce_role import STRIPS, Sums, load_stages
from agg.kernels.protocol.call import CtaRoles
from agg.kernels.protocol.tile_flags import TileFlags
from agg.ops.gemm_rs.rules import GEMM_RS
from agg.ops.launching import Options, prepare
from agg.ops.operands import check_matrix, check_weight, check_width, weight_tiles
from agg.ops.parameters import link_of, setup_of, trace_of
from agg.ops.workspace import Workspace


def gemm_reduce_scatter(
    a: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, workspace: Workspace, options: Options
) -> None:
    """out = this rank's rows of the ranks' sum of a · weightᵀ, on the current stream. Collective."""
    prepare_gemm_reduce_scatter(a, weight, out, workspace, options)()


def prepare_gemm_reduce_scatter(
    a: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, workspace: Workspace, options: Options
) -> Launch:
    return prepare(
        workspace,
        options,
        (a, weight, out),
        lambda: _checked_problem(a, weight, out, workspace),
        lambda chosen: gemm_reduce_scatter_call(a, weight, out, workspace, chosen),
    )


def _checked_problem(a: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, workspace: Workspace) -> Problem:
    (m, k), n, world = a.shape, len(weight), workspace.fabric.world
    problem = workspace.problem(GEMM_RS, Shape(m, n, k))
    problem.check_supported()
    if m % world or m > workspace.max_rows:
        raise BadInput(
            f"a has {m} rows. Use a multiple of the {world} ranks, up to max_rows = {workspace.max_rows}."
        )
    check_matrix("a", a, (m, k), workspace)
    check_width(f"weight has {n} rows", n, workspace)
    check_weight(weight, (n, k), workspace)
    check_matrix("out", out, (m // world, n), workspace)
    return problem


def gemm_reduce_scatter_call(
    a: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: LaunchOptions,
    trace_events: torch.Tensor | None = None,
) -> KernelCall:
    """Checks the operands. All ranks must have the same tile and group_m."""
    fabric, flags = workspace.fabric, workspace.tile_flags
    _checked_problem(a, weight, out, workspace).check(options)
    assert flags, "a workspace with an n has them"
    slots = workspace.gathered(len(a), len(weight)).view(fabric.world, *out.shape)
    grid = Grid(
        blocks=ceil_div(len(out), options.block_m),
        columns=ceil_div(len(weight), options.block_n),
        group=max(1, options.group_m // fabric.world),
    )
    sums = Sums(
        sources=workspace.buffer.addresses, slot_rows=len(out), rank=fabric.rank, world=fabric.world,
        out=out, rows=len(out), n_vectors=row_vectors(out),
    )  # fmt: skip
    constants = constants_for(
        fabric.spec, block_m=options.block_m, block_n=options.block_n, block_k=options.block_k,
        transposed=not weight.is_contiguous(),
        load_stages=load_stages(options.block_m * options.block_n // STRIPS.value, fabric.spec),
    )  # fmt: skip
    return KernelCall(
        gemm_reduce_scatter_kernel,
        fabric.spec.sm_count,
        setup_of(workspace, len(out)),
        CtaRoles(comm_ctas=options.num_comm_sms, rejoin=int(options.rejoin)),
        grid,
        TileFlags(local=words(flags.local), peers=flags.addresses),
        sums,
        link_of(fabric),
        trace_of(trace_events, fabric.spec.sm_count),
        TensorDescriptor.from_tensor(a, [options.block_m, options.block_k]),
        weight_tiles(weight, options.block_n, options.block_k),
        TensorDescriptor.from_tensor(slots, [1, options.block_m, options.block_n // 2]),
        a.shape[1],
        constants,
        num_warps=options.num_warps,
        num_stages=options.num_stages,
        **assembler(options.opt_level),
    )
