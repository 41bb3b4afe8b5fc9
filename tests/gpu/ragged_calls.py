"""Small ragged calls of each kernel, for compute-sanitizer to watch."""

from agg.ops.gather.launch import prepare_copy
from tests.kernels import test_fp8, test_scatter
from tests.kernels.sm90 import test_products as sm90
from tests.one_rank import SPEC, assert_exact, integers, make_workspace, offer, scatter_workspace

for nodes in (1, 2):
    for rank, rows_per_rank, n, k in ((0, 1, 8, 8), (3, 129, 264, 1544), (1, 127, 136, 328)):
        workspace = make_workspace(4, rows_per_rank, k, rank=rank, nodes=nodes, timeout_s=120)
        assert_exact(workspace, rows_per_rank, n)
        assert_exact(workspace, rows_per_rank, n, num_comm_sms=5, chunk_kib=4, split_tiles=3, split_parts=3)
        shard = offer(workspace, integers(4 * rows_per_rank, k))
        prepare_copy(shard, workspace)()
        workspace.fabric.synchronize()
test_scatter.assert_exact(scatter_workspace(3, 129, 136, rank=1, timeout_s=120), 129, 24)
test_fp8.test_each_row_keeps_its_own_scale(1, 45, 136, 48, True, {})
test_fp8.test_the_largest_tile_promotes_each_half_to_its_own_columns(2064, {})
for options in sm90.OPTIONS if SPEC.arch == 90 else ():
    sm90.assert_gathers(make_workspace(4, 129, 1544, rank=3, timeout_s=120), 4 * 129, 264, options)
    sm90.assert_scatters(scatter_workspace(3, 129, 136, rank=1, timeout_s=120), 3 * 129, 24, options)
print("all calls were right")
