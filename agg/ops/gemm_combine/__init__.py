"""Grouped GEMM + combine."""
