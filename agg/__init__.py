"""A benchmark of a fused all-gather + GEMM kernel."""

from agg.plan.options import KernelOptions
from agg.plan.targets import ByTarget

__version__ = "0.1.0"
__all__ = ["ByTarget", "KernelOptions", "__version__"]
