"""GEMM + reduce-scatter in one launch."""

import torch

from agg.config.backends import SM90
from agg.config.options import LaunchOptions
from agg.config.problem import Problem
from agg.config.shape import Shape
from agg.errors import BadInput
from agg.kernels.launch import Launch
from agg.ops.back_ends import Sm90Module
from agg.ops.buffer_turns import AlternatingCall
from agg.ops.gemm_rs import portable
from agg.ops.gemm_rs.rules import GEMM_RS
from agg.ops.launching import Options, prepare
from agg.ops.operands import Scales, as_scaled, check_matrix, check_scales, check_weight, check_width
from agg.ops.workspace import Workspace

sm90 = Sm90Module("agg.ops.gemm_rs.sm90")


def gemm_reduce_scatter(
    a: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: Options,
    scales: Scales | None = None,
) -> None:
    """out = this rank's rows of the ranks' sum of a · weightᵀ, on the current stream. Collective."""
    prepare_gemm_reduce_scatter(a, weight, out, workspace, options, scales)()


def prepare_gemm_reduce_scatter(
    a: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: Options,
    scales: Scales | None = None,
) -> Launch:
    return prepare(
        workspace,
        options,
        (a, weight, out, *(scales or ())),
        lambda: _checked_problem(a, weight, out, workspace, scales),
        lambda chosen: gemm_reduce_scatter_call(a, weight, out, workspace, chosen, scales=scales),
    )


def _checked_problem(
    a: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, workspace: Workspace, scales: Scales | None
) -> Problem:
    (m, k), n, world = a.shape, len(weight), workspace.fabric.world
    problem = workspace.problem(GEMM_RS, Shape(m, n, k))
    problem.check_supported()
    if workspace.is_fp8 and not workspace.scatters:
        raise BadInput("In this workspace FP8 is for all-gather + GEMM only. Use bf16 or fp16.")
    assert workspace.scatters, "only a workspace with an n has the flags"
    if m % world or m > workspace.max_rows:
        raise BadInput(
            f"a has {m} rows. Use a multiple of the {world} ranks, up to max_rows = {workspace.max_rows}."
        )
    check_matrix("a", a, (m, k), workspace)
    check_width(f"weight has {n} rows", n, workspace)
    check_weight(weight, (n, k), workspace)
    check_matrix("out", out, (m // world, n), workspace, workspace.out_dtype)
    check_scales(scales, a, weight, workspace)
    return as_scaled(problem, scales)


def gemm_reduce_scatter_call(
    a: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: LaunchOptions,
    trace_events: torch.Tensor | None = None,
    scales: Scales | None = None,
) -> AlternatingCall:
    """Checks the operands. With `trace_events`, the launch traces itself into them."""
    problem = _checked_problem(a, weight, out, workspace, scales)
    if options.flags_in_data:
        problem.check_inbox(workspace.inboxes[0].nbytes)
    problem.check(options)
    call = sm90.sm90_call if options.backend == SM90 else portable.portable_call
    return AlternatingCall(
        workspace.turn,
        lambda buffer: call(a, weight, out, workspace, options, buffer, trace_events, scales),
    )


def trace_slots(out: torch.Tensor, workspace: Workspace, options: LaunchOptions) -> int:
    """The trace events that one call can leave."""
    if options.backend == SM90:
        return workspace.fabric.spec.sm_count * sm90.EVENTS_PER_CTA
    return portable.trace_slots(out, workspace, options)
