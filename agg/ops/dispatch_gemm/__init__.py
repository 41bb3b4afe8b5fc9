"""Dispatch + grouped GEMM."""
