"""From operands and a caller's options to a launch, which is prepared once and then remembered."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import NamedTuple

import torch

from agg.comm.bootstrap import COMPILE_GRACE_S
from agg.config.backends import SM90
from agg.config.options import KernelOptions, LaunchOptions, given_for
from agg.config.problem import Problem, choose_options
from agg.config.triton_releases import unknown_triton_note
from agg.config.tuning_cache import look_up
from agg.kernels.launch import Launch
from agg.ops.back_ends import fallback_note, why_not_built
from agg.ops.buffer_turns import AlternatingCall
from agg.ops.warm_launches import rounded_up
from agg.ops.workspace import Workspace

Options = KernelOptions | LaunchOptions


class _Case(NamedTuple):
    """All that makes a call a first one."""

    options: KernelOptions
    problem: Problem
    epilogue: tuple[str | float, ...]
    transposed: bool


def prepare(
    workspace: Workspace,
    options: Options,
    operands: Sequence[torch.Tensor],
    describe: Callable[[], Problem],
    call: Callable[[LaunchOptions], AlternatingCall],
    epilogue: tuple[str | float, ...] = (),
) -> Launch:
    """The next call's launch. `describe` and `call` both check the operands, of which the second is the weight.

    A caller's operands come and go, so each buffer's launch is bound when it is first needed. With finished
    options, as a benchmark has them, both are bound now. `epilogue` is what else tells one launch from another.
    """
    workspace.check()
    if (warm := workspace.warm) is not None:
        layout = (options, epilogue, *[(one.shape, one.stride(), one.dtype, one.device) for one in operands])
        if launch := warm.find(layout, operands):
            return launch
        if warm.is_filling:
            assert isinstance(options, KernelOptions)
            case = _Case(options, rounded_up(describe(), workspace.max_rows), epilogue, _is_transposed(operands))
            return _bind_agreed(workspace, case, lambda agreed: warm.add(layout, call(agreed), operands), call)
    buffer, launches = workspace.turn.buffer ^ 1, workspace.launches
    # All that the checks and the launch read of a tensor. An address belongs to one device.
    key = (buffer, options, epilogue, *[(one.data_ptr(), one.shape, one.stride(), one.dtype) for one in operands])
    if launch := launches.get(key):
        return launch
    if isinstance(options, LaunchOptions):
        return launches.remember(key, launches.remember((buffer ^ 1, *key[1:]), call(options).bind()))
    case = _Case(options, describe(), epilogue, _is_transposed(operands))
    return launches.remember(key, _bind_agreed(workspace, case, lambda agreed: call(agreed).bind_to(buffer), call))


def _is_transposed(operands: Sequence[torch.Tensor]) -> bool:
    return not operands[1].is_contiguous()


def _bind_agreed(
    workspace: Workspace,
    case: _Case,
    bind: Callable[[LaunchOptions], Launch],
    call: Callable[[LaunchOptions], AlternatingCall],
) -> Launch:
    if case in workspace.agreed:
        return bind(workspace.agreed[case])
    agreed = _agree(workspace, case)
    if agreed.backend == SM90 and (fault := why_not_built(lambda: call(agreed), workspace.fabric.bootstrap)):
        agreed = _agree(workspace, case._replace(problem=case.problem._replace(sm90_fault=fault)))
        warnings.warn(fallback_note(fault), stacklevel=1)
    with workspace.fabric.bootstrap.together("compile its kernel", COMPILE_GRACE_S):
        launch = bind(agreed)
    workspace.agreed[case] = agreed
    return launch


def _agree(workspace: Workspace, case: _Case) -> LaunchOptions:
    """On a shape's first call the hosts meet, so that all use rank 0's tuning and none spins while one compiles.

    They must agree in the whole case. Otherwise some would later meet without the others.
    """
    bootstrap, (options, problem, epilogue, transposed) = workspace.fabric.bootstrap, case
    call = {"the operator": problem.op, **dict(zip("MNK", problem.shape, strict=True)), "the dtype": problem.dtype}
    layout = "transposed" if transposed else "contiguous"
    call |= {"the weight": layout, "the epilogue": repr(epilogue), "options": repr(options)}
    bootstrap.require_same(call, "calls")
    winner = None if problem.sm90_fault else look_up(problem, warnings.warn)
    if workspace.fabric.device.type == "cpu":  # whatever GPU it stands in for, it needs the interpreter
        problem = problem._replace(placement="cpu")
    elif note := unknown_triton_note(problem.device.arch):
        warnings.warn(note, stacklevel=1)
    with bootstrap.together("choose its options"):
        own = choose_options(problem, given_for(options, problem.device.arch), winner)[0]
    chosen = asdict(own), bool(winner and winner.unfused and not (transposed or problem.is_fp8))
    values, unfused = bootstrap.from_rank_zero(lambda: chosen, "choose its options")
    if unfused:
        workspace.faster_unfused.add(problem.shape)
    return LaunchOptions(**values)
