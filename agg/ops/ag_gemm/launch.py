"""All-gather + GEMM in one launch."""

from typing import NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from agg.config.chunks import Chunks, ceil_div, cut_chunks
from agg.config.options import LaunchOptions
from agg.config.problem import Problem
from agg.config.shape import Shape
from agg.errors import BadInput
from agg.kernels.launch import KernelCall, Launch, Unaligned, assembler, constants_for, row_vectors
from agg.kernels.portable import fp8
from agg.kernels.portable.ag_gemm import all_gather_gemm_kernel
from agg.kernels.portable.compute_role import Tiling
from agg.kernels.portable.split_k import SplitK
from agg.kernels.protocol.call import CtaRoles
from agg.kernels.protocol.instructions import HALF_SHARE
from agg.ops.ag_gemm.rules import AG_GEMM
from agg.ops.launching import Options, prepare
from agg.ops.operands import check_matrix, check_shard, check_weight, weight_tiles
from agg.ops.parameters import link_of, route_of, setup_of, trace_of
from agg.ops.workspace import Workspace


class Scales(NamedTuple):
    """For FP8: float32, and each either one number or one per row."""

    shard: torch.Tensor
    weight: torch.Tensor


def all_gather_gemm(
    shard: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: Options,
    scales: Scales | None = None,
) -> None:
    """out = all_gather(shard) · weightᵀ, on the current stream and without waiting for it. Collective."""
    prepare_all_gather_gemm(shard, weight, out, workspace, options, scales)()


def prepare_all_gather_gemm(
    shard: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: Options,
    scales: Scales | None = None,
) -> Launch:
    return prepare(
        workspace,
        options,
        (shard, weight, out, *(scales or ())),
        lambda: _checked_problem(shard, weight, out, workspace, scales),
        lambda chosen: all_gather_gemm_call(shard, weight, out, workspace, chosen, scales=scales),
    )


def _checked_problem(
    shard: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, workspace: Workspace, scales: Scales | None
) -> Problem:
    m, n, k = check_shard(shard, workspace), len(weight), shard.shape[1]
    check_weight(weight, (n, k), workspace)
    check_matrix("out", out, (m, n), workspace, workspace.out_dtype)
    if (scales is not None) != workspace.is_fp8:
        need = "need scale_a and scale_weight" if workspace.is_fp8 else "take no scales"
        raise BadInput(f"Operands in {workspace.dtype} {need}.")
    for name, scale, rows in zip(("scale_a", "scale_weight"), scales or (), (len(shard), n), strict=False):
        if (scale.dtype, scale.device) != (torch.float32, workspace.fabric.device) or not scale.is_contiguous():
            raise BadInput(f"{name} is {scale.dtype} on {scale.device}. Use contiguous float32 on {shard.device}.")
        if scale.numel() not in (1, rows):
            raise BadInput(f"{name} has {scale.numel()} values. Give one, or one for each of the {rows} rows.")
    problem = workspace.problem(AG_GEMM, Shape(m, n, k))
    return problem._replace(dtype="fp8-tensor") if scales and scales.shard.numel() == 1 else problem


def all_gather_gemm_call(
    shard: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: LaunchOptions,
    trace_events: torch.Tensor | None = None,
    scales: Scales | None = None,
) -> KernelCall:
    """Checks the operands. With `trace_events`, the launch traces itself into them."""
    fabric = workspace.fabric
    spec, roles = fabric.spec, options.roles(fabric.nodes)
    problem = _checked_problem(shard, weight, out, workspace, scales)
    problem.check(options, workspace.shard_bytes)
    m, _, k = problem.shape
    chunks = chunks_of(shard, options)
    group_chunks = max(1, options.group_m * options.block_m // chunks.rows)
    stage_ctas = min(roles.comm_ctas + options.stage_helpers, spec.sm_count)
    # With helpers enough, the communication CTAs are left free to pull the head of the first shard.
    pieces = stage_ctas - roles.comm_ctas if 2 * stage_ctas >= 5 * roles.comm_ctas else stage_ctas
    a_tile, accumulation = [options.block_m, options.block_k], _accumulation(problem, options)
    weight_rows = options.block_n // (2 if accumulation == fp8.PROMOTED_SUBTILES.value else 1)
    constants = constants_for(
        spec, nvshmem=bool(fabric.library), transposed=not weight.is_contiguous(), accumulation=accumulation,
        block_m=options.block_m, block_n=options.block_n, block_k=options.block_k,
    )  # fmt: skip
    return KernelCall(
        all_gather_gemm_kernel,
        spec.sm_count,
        setup_of(workspace, len(shard), chunks),
        CtaRoles(
            comm_ctas=roles.comm_ctas,
            inter_ctas=roles.inter_ctas,
            stage_ctas=stage_ctas,
            rejoin=int(options.rejoin),
        ),
        route_of(
            shard, workspace, chunks, pieces, group_chunks, _scales(scales, workspace, m, k) if scales else None
        ),
        link_of(fabric),
        _tiling(out, workspace, options),
        trace_of(trace_events, spec.sm_count),
        TensorDescriptor.from_tensor(shard, a_tile),
        TensorDescriptor.from_tensor(workspace.gathered(m, k), a_tile),
        weight_tiles(weight, weight_rows, options.block_k),
        TensorDescriptor.from_tensor(out, [options.block_m, options.block_n // 2]),
        constants,
        library=fabric.library,
        num_warps=options.num_warps,
        num_stages=options.num_stages,
        **assembler(options.opt_level),
    )


def _scales(scales: Scales, workspace: Workspace, m: int, k: int) -> fp8.Scales:
    return fp8.Scales(
        shard=Unaligned(scales.shard),
        shard_stride=int(scales.shard.numel() > 1),
        weight=Unaligned(scales.weight),
        weight_stride=int(scales.weight.numel() > 1),
        gathered=Unaligned(workspace.buffer.local[m * k :].view(torch.float32)),
    )


def _tiling(out: torch.Tensor, workspace: Workspace, options: LaunchOptions) -> Tiling:
    tiles = ceil_div(out.shape[0], options.block_m) * ceil_div(out.shape[1], options.block_n)
    split_k = SplitK(
        tiles=min(options.split_tiles, tiles),
        parts=options.split_parts,
        taper=int(options.taper_parts),
        accumulators=workspace.partial_sums,
    )
    return Tiling(
        out=out,
        n_vectors=row_vectors(out),
        group_m=options.group_m,
        lockstep=int(options.lockstep),
        split_k=split_k,
    )


def _accumulation(problem: Problem, options: LaunchOptions) -> int:
    if not problem.is_fp8:
        return fp8.PLAIN.value
    on_hopper = problem.device.arch == 90
    if options.fast_accum:
        return (fp8.BANKED if on_hopper else fp8.PLAIN).value
    fills_registers = options.block_m * options.block_n == 2 * HALF_SHARE.value * 32 * options.num_warps
    return (fp8.PROMOTED_SUBTILES if on_hopper and fills_registers else fp8.PROMOTED).value


def chunks_of(shard: torch.Tensor, options: LaunchOptions) -> Chunks:
    """At most one row block high, so that a chunk counts towards two blocks at most."""
    return cut_chunks(min(len(shard), options.block_m), shard[0].nbytes, options.chunk_kib * 1024)
