"""Fused all-gather + GEMM and GEMM + reduce-scatter: a benchmark, and operators for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from agg.config.options import KernelOptions
from agg.config.targets import ByTarget
from agg.errors import PeerTimeout

if TYPE_CHECKING:
    from agg.api.functions import all_gather_matmul, matmul_reduce_scatter
    from agg.api.modules import ColumnParallelLinear, RowParallelLinear
    from agg.api.workspace import Workspace

__version__ = "0.1.0"
__all__ = [
    "ByTarget",
    "ColumnParallelLinear",
    "KernelOptions",
    "PeerTimeout",
    "RowParallelLinear",
    "Workspace",
    "__version__",
    "all_gather_matmul",
    "matmul_reduce_scatter",
]


def __getattr__(name: str) -> Any:
    """The operators load torch, which most of the commands do without."""
    if name not in __all__:
        raise AttributeError(f"module 'agg' has no attribute {name!r}")
    modules = (importlib.import_module(f"agg.api.{module}") for module in ("modules", "functions", "workspace"))
    globals()[name] = next(getattr(module, name) for module in modules if hasattr(module, name))
    return globals()[name]
