"""Fused all-gather + GEMM and GEMM + reduce-scatter: a benchmark, and operators for PyTorch."""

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
    from agg.api import functions, modules, workspace

    globals()[name] = next(getattr(one, name) for one in (modules, functions, workspace) if hasattr(one, name))
    return globals()[name]
