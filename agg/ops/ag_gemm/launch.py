"""All-gather + GEMM: one launch, or a GEMM beside whatever pushes for it."""

import torch

from agg.config.backends import COPY_ENGINE, SM90
from agg.config.options import LaunchOptions
from agg.config.problem import Problem
from agg.config.shape import Shape
from agg.kernels.launch import KernelCall, Launch
from agg.ops.ag_gemm import portable
from agg.ops.ag_gemm.copy_engine import with_copies
from agg.ops.ag_gemm.defaults import beside_copies
from agg.ops.ag_gemm.inter_node import with_gather
from agg.ops.ag_gemm.rules import AG_GEMM
from agg.ops.back_ends import Sm90Module
from agg.ops.buffer_turns import AlternatingCall, JointCall
from agg.ops.launching import Options, prepare
from agg.ops.operands import Scales, as_scaled, check_product, check_scales, check_shard, check_weight
from agg.ops.workspace import Workspace

sm90 = Sm90Module("agg.ops.ag_gemm.sm90")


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
        epilogue=() if out.is_contiguous() else ("transposed",),
    )


def _checked_problem(
    shard: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, workspace: Workspace, scales: Scales | None
) -> Problem:
    m, n, k = check_shard(shard, workspace), len(weight), shard.shape[1]
    check_weight(weight, (n, k), workspace)
    check_product(out, (m, n), workspace)
    check_scales(scales, shard, weight, workspace)
    return as_scaled(workspace.problem(AG_GEMM, Shape(m, n, k)), scales)


def all_gather_gemm_call(
    shard: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: LaunchOptions,
    trace_events: torch.Tensor | None = None,
    scales: Scales | None = None,
) -> AlternatingCall:
    """Checks the operands. With `trace_events`, the launch traces itself into them."""
    _checked_problem(shard, weight, out, workspace, scales).check(options, workspace.shard_bytes)
    call = sm90.sm90_call if options.backend == SM90 else portable.portable_call
    spec = workspace.fabric.spec

    def for_buffer(buffer: int) -> KernelCall | JointCall:
        def gemm(ctas: int) -> KernelCall:
            return call(shard, weight, out, workspace, options, buffer, ctas, trace_events, scales)

        if options.mechanism == COPY_ENGINE:
            return with_copies(gemm(beside_copies(spec).sm_count), shard, scales, workspace, options, buffer)
        if options.backend == SM90 and workspace.network:
            return with_gather(gemm(spec.sm_count - options.num_comm_sms), shard, workspace, options, buffer)
        return gemm(spec.sm_count)

    return AlternatingCall(workspace.turn, for_buffer)


def trace_slots(shard: torch.Tensor, out: torch.Tensor, workspace: Workspace, options: LaunchOptions) -> int:
    """The trace events that one call can leave."""
    return (sm90 if options.backend == SM90 else portable).trace_slots(shard, out, workspace, options)
