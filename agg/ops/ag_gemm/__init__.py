"""All-gather + GEMM."""
