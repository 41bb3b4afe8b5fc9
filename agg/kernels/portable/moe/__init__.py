"""A mixture of experts: dispatch + grouped GEMM, and grouped GEMM + combine."""
