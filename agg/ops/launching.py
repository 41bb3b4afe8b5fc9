"""From operands and a caller's options to a launch, which is prepared once and then remembered."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict

import torch

from agg.fabric.control import COMPILE_GRACE_S
from agg.kernels.launch import KernelCall, Launch
from agg.ops.baselines import prepare_copy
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
    """`describe` and `call` both check the operands, of which the second is the weight."""
    workspace.check()
    # All that the checks and the launch read of a tensor. An address belongs to one device.
    key = (options, *[(one.data_ptr(), one.shape, one.stride(), one.dtype) for one in operands])
    if launch := workspace.launches.get(key):
        return launch
    if isinstance(options, LaunchOptions):
        return workspace.remember(key, call(options).bind())
    problem = describe()
    case = options, problem, (transposed := not operands[1].is_contiguous())
    if case in workspace.agreed:
        return workspace.remember(key, call(workspace.agreed[case]).bind())
    agreed = _agree(workspace, options, problem, transposed)
    with workspace.fabric.control.together("compile its kernel", COMPILE_GRACE_S):
        launch = call(agreed).bind()
    workspace.agreed[case] = agreed
    return workspace.remember(key, launch)


def prepare_gather(shard: torch.Tensor, workspace: Workspace) -> Launch:
    """For the all-gather alone, which has one kernel and no options."""
    workspace.check()
    key = shard.data_ptr(), shard.shape, shard.stride(), shard.dtype
    if launch := workspace.launches.get(key):
        return launch
    meeting = workspace.fabric.control.together("compile its kernel", COMPILE_GRACE_S)
    with nullcontext() if workspace.has_gathered else meeting:
        launch = prepare_copy(shard, workspace)
    workspace.has_gathered = True
    return workspace.remember(key, launch)


def _agree(workspace: Workspace, options: KernelOptions, problem: Problem, transposed: bool) -> LaunchOptions:
    """On a shape's first call the hosts meet, so that all use rank 0's tuning and none spins while one compiles.

    They must agree in all that makes a call a first one. Otherwise some would later meet without the others.
    """
    control = workspace.fabric.control
    call = {"the operator": problem.op, **dict(zip("MNK", problem.shape, strict=True)), "the dtype": problem.dtype}
    layout = "transposed" if transposed else "contiguous"
    control.require_same(call | {"the weight": layout, "options": repr(options)}, "calls")
    winner = look_up(problem, warnings.warn)
    with control.together("choose its options"):
        own = choose_options(problem, given_for(options, problem.device.arch), winner)[0]
    return LaunchOptions(**control.from_rank_zero(lambda: asdict(own), "choose its options"))
