"""GEMM + all-reduce in one launch."""

from dataclasses import replace
from functools import lru_cache

import torch

from agg.config.backends import ONE_SHOT, SM90, TWO_SHOT
from agg.config.options import KernelOptions, LaunchOptions, given_for
from agg.config.problem import Problem
from agg.config.shape import Shape
from agg.errors import BadInput
from agg.kernels.launch import Launch
from agg.ops.back_ends import Sm90Module
from agg.ops.buffer_turns import AlternatingCall, TwoTurnCall
from agg.ops.gemm_ar import portable
from agg.ops.gemm_ar.defaults import rows_needed
from agg.ops.gemm_ar.epilogue import PLAIN_SUM, AfterSum
from agg.ops.gemm_ar.rules import GEMM_AR
from agg.ops.gemm_rs import launch as gemm_rs
from agg.ops.launching import Options, prepare
from agg.ops.operands import check_matrix, check_weight, check_width
from agg.ops.workspace import Workspace

sm90 = Sm90Module("agg.ops.gemm_ar.sm90")


def gemm_all_reduce(
    a: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: Options,
    after: AfterSum = PLAIN_SUM,
) -> None:
    """out = the ranks' sum of a · weightᵀ, and what comes `after` it, on the current stream. Collective."""
    prepare_gemm_all_reduce(a, weight, out, workspace, options, after)()


def prepare_gemm_all_reduce(
    a: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: Options,
    after: AfterSum = PLAIN_SUM,
) -> Launch:
    fabric, extras = workspace.fabric, after.tensors
    if isinstance(options, KernelOptions) and rows_needed(ONE_SHOT, a.shape[0], fabric.world) > workspace.max_rows:
        options = _two_shots_unless_given(options, fabric.spec.arch)
    return prepare(
        workspace,
        options,
        (a, weight, out, *extras.values()),
        lambda: _checked_problem(a, weight, out, workspace, after),
        lambda chosen: gemm_all_reduce_call(a, weight, out, workspace, chosen, after=after),
        epilogue=(*extras, after.eps),
    )


@lru_cache(maxsize=64)
def _two_shots_unless_given(options: KernelOptions, arch: int) -> KernelOptions:
    return options if "algorithm" in given_for(options, arch) else replace(options, algorithm=TWO_SHOT)


def _checked_problem(
    a: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, workspace: Workspace, after: AfterSum
) -> Problem:
    (m, k), n = a.shape, len(weight)
    problem = workspace.problem(GEMM_AR, Shape(m, n, k))
    problem.check_supported()
    assert workspace.scatters, "only a workspace with an n has the flags"
    check_matrix("a", a, (m, k), workspace)
    check_width(f"weight has {n} rows", n, workspace)
    check_weight(weight, (n, k), workspace)
    check_matrix("out", out, (m, n), workspace)
    after.check(m, n, workspace)
    return problem


def gemm_all_reduce_call(
    a: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: LaunchOptions,
    trace_events: torch.Tensor | None = None,
    after: AfterSum = PLAIN_SUM,
) -> AlternatingCall:
    """Checks the operands. With `trace_events`, the launch traces itself into them."""
    _checked_problem(a, weight, out, workspace, after).check(options)
    assert options.algorithm, "the defaults choose one"
    if (needed := rows_needed(options.algorithm, len(a), workspace.fabric.world)) > workspace.max_rows:
        raise BadInput(
            f"a has {len(a)} rows, for which {options.algorithm} needs max_rows = {needed}, and the workspace has "
            f"{workspace.max_rows}. Raise max_rows"
            + (", or leave algorithm out." if options.algorithm == ONE_SHOT else ".")
        )
    call = sm90.sm90_call if options.backend == SM90 else portable.portable_call
    return (AlternatingCall if options.algorithm == ONE_SHOT else TwoTurnCall)(
        workspace.turn,
        lambda buffer: call(a, weight, out, workspace, options, buffer, trace_events, after),
    )


def trace_slots(out: torch.Tensor, workspace: Workspace, options: LaunchOptions) -> int:
    """The trace events that one call can leave."""
    return (gemm_rs if options.backend == SM90 else portable).trace_slots(out, workspace, options)
