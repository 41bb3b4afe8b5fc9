"""`agg.matmul_all_reduce`: the function, its operator and its launch."""
