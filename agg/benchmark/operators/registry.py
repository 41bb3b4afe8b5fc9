"""Each operator's trial, by the operator's name."""

from typing import Any

from agg.benchmark.operators.ag_gemm import AgGemmTrial
from agg.benchmark.operators.experts.trials import DispatchGemmTrial, GemmCombineTrial, MoeTrial
from agg.benchmark.operators.gather import GatherTrial
from agg.benchmark.operators.gemm_ar import GemmArTrial
from agg.benchmark.operators.gemm_rs import GemmRsTrial
from agg.benchmark.operators.weight_gradient import AgWgradTrial, WgradTrial

TRIALS: dict[str, Any] = {
    trial.operator.name: trial
    for trial in (
        AgGemmTrial, GemmRsTrial, GemmArTrial, DispatchGemmTrial, GemmCombineTrial, MoeTrial, GatherTrial,
        AgWgradTrial, WgradTrial,
    )
}  # fmt: skip
