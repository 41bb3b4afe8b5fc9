"""Frozen options for the operators with a GEMM."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from agg.errors import BadInput
from agg.plan.device import DeviceSpec
from agg.plan.job import Job, RowRequest
from agg.plan.operators import gemm_of
from agg.plan.option_values import AUTO
from agg.plan.options import LaunchOptions
from agg.plan.problem import Problem, Winner


def fill_options(problem: Problem, given: Mapping[str, Any]) -> LaunchOptions:
    """`given`, and defaults that suit it. Not yet checked."""
    # A J of 0 asks for the budget to be divided.
    given = {name: value for name, value in given.items() if value or name != "num_intra_comm_sms"}
    gemm = gemm_of(problem.op)
    return LaunchOptions(**{**gemm.unused_options, **gemm.defaults.load()(problem, given), **given})


def choose_options(
    problem: Problem, given: Mapping[str, Any], winner: Winner | None
) -> tuple[LaunchOptions, list[str]]:
    """Checked options, and which of them are the winner's.

    Beside other values than its own, a winner gives only what its search set, and the rest follows as defaults.
    """
    if winner:
        whole = given.items() <= winner.options.items()
        tuned = {name: value for name, value in winner.options.items() if whole or name in winner.searched}
        with suppress(BadInput):
            options = fill_options(problem, {**tuned, **given})
            problem.check(options)
            return options, [
                name for name, _ in vars(options).items() & winner.options.items() if name not in given
            ]
    options = fill_options(problem, given)
    problem.check(options)
    return options, []


def resolve_fused(
    job: Job, request: RowRequest, device: DeviceSpec, winner: Winner | None
) -> tuple[LaunchOptions, dict[str, str]]:
    fixed = {name: given.value for name, given in request.given.items() if given.value != AUTO}
    _check_split(job, request, fixed, device)
    try:
        options, taken = choose_options(job.problem(request.shape, device), fixed, winner)
    except BadInput as error:
        raise BadInput(f"Shape {request.shape}: {error}") from None
    sources = dict.fromkeys(vars(options), "default") | {"num_comm_sms": AUTO}
    sources |= {name: given.source if name in fixed else AUTO for name, given in request.given.items()}
    if job.link.nodes > 1 and not fixed.get("num_intra_comm_sms"):
        sources["num_intra_comm_sms"] = AUTO
    return options, sources | dict.fromkeys(taken, "tuned")


def _check_split(job: Job, request: RowRequest, fixed: Mapping[str, Any], device: DeviceSpec) -> None:
    """As `LaunchOptions.check` would, but in the words that the counts were given in."""
    most = device.sm_count - 1
    has = f"{device.name} has {device.sm_count}"
    if job.placement == "shared":
        has = f"each of {job.world} ranks has {device.sm_count} on this GPU"
    budget, intra, given = fixed.get("num_comm_sms"), fixed.get("num_intra_comm_sms", 0), request.given
    if budget is None:
        most -= job.link.nodes > 1
        if intra > most:
            raise BadInput(f"{given['num_intra_comm_sms'].origin} leaves no SM to compute: {has}. Use 0 to {most}.")
    elif not 1 <= budget <= most:
        written, role = given["num_comm_sms"], "copy" if budget == 0 else "compute"
        raise BadInput(f"{written.origin} leaves no SM to {role}: {has}. Use 1 to {most}, or auto.{written.remedy}")
    elif intra > budget:
        raise BadInput(
            f"{given['num_intra_comm_sms'].origin} is more than the budget that {given['num_comm_sms'].origin} "
            f"gives shape {request.shape}. Use 0 to {budget}, or raise the budget."
        )
