"""A layer of experts on Hopper. Its tables, counters and flags are those of the portable kernels."""
