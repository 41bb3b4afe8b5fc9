"""GEMM + all-reduce on Hopper, in one shot or two, with a bias, a residual and an RMSNorm after the sum."""
