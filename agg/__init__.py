"""A benchmark of a fused all-gather + GEMM kernel."""

__version__ = "0.1.0"
__all__ = ["__version__"]
