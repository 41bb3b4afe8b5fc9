"""Fused all-gather + GEMM and GEMM + reduce-scatter: a benchmark, and operators for PyTorch."""

from typing import TYPE_CHECKING, Any

from agg.config.options import KernelOptions
from agg.config.targets import ByTarget
from agg.errors import PeerTimeout, Unavailable

if TYPE_CHECKING:
    from agg.api.case import Case
    from agg.api.functions import all_gather_matmul, matmul_reduce_scatter
    from agg.api.modules import ColumnParallelLinear, RowParallelLinear
    from agg.api.workspace import Workspace

__version__ = "0.1.0"
__all__ = [
    "ByTarget",
    "Case",
    "ColumnParallelLinear",
    "KernelOptions",
    "PeerTimeout",
    "RowParallelLinear",
    "Unavailable",
    "Workspace",
    "__version__",
    "all_gather_matmul",
    "matmul_reduce_scatter",
]


def __getattr__(name: str) -> Any:
    """The operators load torch, which most of the commands do without."""
    if name not in __all__:
        raise AttributeError(f"module 'agg' has no attribute {name!r}")
    from agg.api import case, functions, modules, workspace

    globals()[name] = next(
        getattr(one, name) for one in (case, modules, functions, workspace) if hasattr(one, name)
    )
    return globals()[name]
