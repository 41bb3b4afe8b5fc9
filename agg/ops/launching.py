"""From operands and a caller's options to a launch, which is prepared once and then remembered."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict

import torch

from agg.fabric.control import COMPILE_GRACE_S
from agg.kernels.launch import KernelCall, Launch
from agg.ops.workspace import Workspace
from agg.plan.options import KernelOptions, LaunchOptions, given_for
from agg.plan.problem import Problem
from agg.plan.resolve_fused import choose_options
from agg.records.tuning_cache import look_up

Options = KernelOptions | LaunchOptions


def prepare(
    workspace: Workspace,
    options: Options,
    operands: Sequence[torch.Tensor],
    describe: Callable[[], Problem],
    call: Callable[[LaunchOptions], KernelCall],
) -> Launch:
    """`describe` checks the operands, of which the second is the weight."""
    workspace.check()
    # All that the checks and the launch read of a tensor. An address belongs to one device.
    key = (options, *((one.data_ptr(), one.shape, one.stride(), one.dtype) for one in operands))
    if launch := workspace.launches.get(key):
        return launch
    problem = describe()
    if isinstance(options, LaunchOptions):
        return workspace.remember(key, call(options).bind())
    case = options, problem, operands[1].is_contiguous()
    if case in workspace.agreed:
        return workspace.remember(key, call(workspace.agreed[case]).bind())
    agreed = _agree(workspace, options, problem)
    with workspace.fabric.control.together("compile its kernel", COMPILE_GRACE_S):
        launch = call(agreed).bind()
    workspace.agreed[case] = agreed
    return workspace.remember(key, launch)


def _agree(workspace: Workspace, options: KernelOptions, problem: Problem) -> LaunchOptions:
    """On a shape's first call the hosts meet, so that all use rank 0's tuning and none spins while one compiles."""
    control = workspace.fabric.control
    travelling = problem.shape.n if problem.op == "gemm-rs" else problem.shape.k
    call = {"the operator": problem.op, "M": problem.shape.m, "the width that travels": travelling}
    control.require_same(call | {"options": repr(options)}, "calls")
    winner = look_up(problem, warnings.warn)
    with control.together("choose its options"):
        own = choose_options(problem, given_for(options, problem.device.arch), winner)[0]
    return LaunchOptions(**control.from_rank_zero(lambda: asdict(own), "choose its options"))
