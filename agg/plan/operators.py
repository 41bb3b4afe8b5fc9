"""The registry of operators."""

from collections.abc import Callable
from dataclasses import dataclass

from agg.plan.device import DeviceSpec
from agg.plan.job import Job, RowRequest
from agg.plan.options import GatherOptions, LaunchOptions
from agg.plan.problem import Winner
from agg.plan.resolve_fused import resolve_fused
from agg.plan.resolve_gather import resolve_gather
from agg.plan.rows import Case, gather_cases, gemm_cases
from agg.plan.settings import Settings

# From a row, its device and its tuned winner to its options and their sources.
Resolve = Callable[
    [Job, RowRequest, DeviceSpec, Winner | None], tuple[LaunchOptions | GatherOptions, dict[str, str]]
]


@dataclass(frozen=True)
class Operator:
    summary: str
    impls: tuple[str, ...]  # the first is agg's own kernel, which is checked even when it is not timed
    cases: Callable[[Settings, str, int], list[Case]]  # from the settings, the placement and the world size
    resolve: Resolve
    trial: str  # its `agg.measure.trial.Trial`, named and not imported because that needs torch
    fused: bool = False  # has a GEMM in its kernel, and so can be traced and tuned


OPERATORS = {
    "ag-gemm": Operator(
        "all-gather + GEMM in one launch",
        ("fused", "gemm", "gather", "serial", "pipelined", "async-tp", "copy"),
        gemm_cases,
        resolve_fused,
        "agg.measure.ag_gemm_trial:AgGemmTrial",
        fused=True,
    ),
    "gemm-rs": Operator(
        "GEMM + reduce-scatter in one launch",
        ("fused", "gemm", "reduce-scatter", "serial", "pipelined", "async-tp"),
        gemm_cases,
        resolve_fused,
        "agg.measure.gemm_rs_trial:GemmRsTrial",
        fused=True,
    ),
    "gather": Operator(
        "the all-gather alone",
        ("copy", "gather"),
        gather_cases,
        resolve_gather,
        "agg.measure.gather_trial:GatherTrial",
    ),
}
