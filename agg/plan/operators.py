"""The registry of operators."""

from collections.abc import Callable
from dataclasses import dataclass

from agg.plan.device import DeviceSpec
from agg.plan.job import Job, RowRequest
from agg.plan.options import GatherOptions, KernelOptions
from agg.plan.resolve_ag_gemm import resolve_ag_gemm
from agg.plan.resolve_gather import resolve_gather
from agg.plan.rows import Case, ag_gemm_cases, gather_cases
from agg.plan.settings import Settings


@dataclass(frozen=True)
class Operator:
    impls: tuple[str, ...]  # the first is agg's own kernel, which is checked even when it is not timed
    cases: Callable[[Settings, str, int], list[Case]]  # from the settings, the placement and the world size
    resolve: Callable[[Job, RowRequest, DeviceSpec], tuple[KernelOptions | GatherOptions, dict[str, str]]]
    trial: str  # its `agg.measure.trial.Trial`, named and not imported because that needs torch
    traces: bool = False


OPERATORS = {
    "ag-gemm": Operator(
        ("fused", "gemm", "gather", "serial", "pipelined", "async-tp", "copy"),
        ag_gemm_cases,
        resolve_ag_gemm,
        "agg.measure.ag_gemm_trial:AgGemmTrial",
        traces=True,
    ),
    "gather": Operator(("copy", "gather"), gather_cases, resolve_gather, "agg.measure.gather_trial:GatherTrial"),
}
