"""Fused all-gather + GEMM and GEMM + reduce-scatter: a benchmark, and operators for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from agg.config.options import KernelOptions
from agg.config.targets import ByTarget
from agg.errors import PeerTimeout, Unavailable

if TYPE_CHECKING:
    from agg import symm_mem
    from agg.api.case import Case
    from agg.api.experts.function import moe
    from agg.api.functions import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
    from agg.api.models.layers import ColumnParallelLinear, RowParallelLinear
    from agg.api.models.parallelize import parallelize
    from agg.api.models.styles import ColwiseParallel, RowwiseParallel
    from agg.api.own_workspace import Workspace
    from agg.api.workspace import warm_up

__version__ = "0.1.0"
__all__ = [
    "ByTarget",
    "Case",
    "ColumnParallelLinear",
    "ColwiseParallel",
    "KernelOptions",
    "PeerTimeout",
    "RowParallelLinear",
    "RowwiseParallel",
    "Unavailable",
    "Workspace",
    "__version__",
    "all_gather_matmul",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "moe",
    "parallelize",
    "symm_mem",
    "warm_up",
]


# These load torch, which most of the commands do without.
_MODULES = {
    "Case": "agg.api.case",
    "ColumnParallelLinear": "agg.api.models.layers",
    "ColwiseParallel": "agg.api.models.styles",
    "RowParallelLinear": "agg.api.models.layers",
    "RowwiseParallel": "agg.api.models.styles",
    "Workspace": "agg.api.own_workspace",
    "all_gather_matmul": "agg.api.functions",
    "matmul_all_reduce": "agg.api.functions",
    "matmul_reduce_scatter": "agg.api.functions",
    "moe": "agg.api.experts.function",
    "parallelize": "agg.api.models.parallelize",
    "warm_up": "agg.api.workspace",
}


def __getattr__(name: str) -> Any:
    if name == "symm_mem":
        return importlib.import_module("agg.symm_mem")
    if name not in _MODULES:
        raise AttributeError(f"module 'agg' has no attribute {name!r}")
    for module in ("functions", "experts.function"):  # any name registers torch.ops.agg, for exported programs
        importlib.import_module(f"agg.api.{module}")
    globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return globals()[name]
