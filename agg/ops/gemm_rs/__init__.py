"""GEMM + reduce-scatter."""
