"""Small ragged calls, on one node and on two, for compute-sanitizer to watch."""

from agg.ops.baselines import prepare_copy
from tests.one_rank import assert_exact, integers, make_workspace, offer

for nodes in (1, 2):
    for rank, rows_per_rank, n, k in ((0, 1, 8, 8), (3, 129, 264, 1544), (1, 127, 136, 328)):
        workspace = make_workspace(4, rows_per_rank, k, rank=rank, nodes=nodes, timeout_s=120)
        assert_exact(workspace, rows_per_rank, n)
        assert_exact(workspace, rows_per_rank, n, num_comm_sms=5, chunk_kib=4, split_tiles=3, split_parts=3)
        shard = offer(workspace, integers(4 * rows_per_rank, k))
        prepare_copy(shard, workspace)()
        workspace.fabric.synchronize()
print("all calls were right")
