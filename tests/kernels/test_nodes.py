"""One rank among several nodes."""

import pytest
import torch
import triton.language as tl

from agg.errors import PeerTimeout
from agg.kernels.protocol import inter_node as inter_node
from agg.kernels.protocol import network
from agg.kernels.protocol.instructions import INTERPRETED
from agg.ops.gather.launch import prepare_copy
from tests.one_rank import SPEC, assert_exact, integers, make_workspace, offer, run_fused, set_epoch, silence


@pytest.mark.parametrize(
    ("world", "nodes", "rank", "rows_per_rank", "k"),
    [
        (4, 2, 0, 64, 16),
        (4, 2, 3, 1, 8),
        (6, 2, 4, 27, 72),
        (6, 3, 3, 45, 8),
        (3, 3, 1, 65, 16),
        (4, 2, 1, 70, 4104),
    ],
)
def test_the_product_is_exact_and_the_shard_leaves_once_for_each_other_node(world, nodes, rank, rows_per_rank, k):
    workspace = make_workspace(world, rows_per_rank, k, rank=rank, nodes=nodes)
    assert_exact(workspace, rows_per_rank, 8, num_comm_sms=3, num_intra_comm_sms=2, chunk_kib=256)
    launched = workspace.launched()
    assert (launched.intra_ctas, launched.inter_ctas, launched.compute_ctas) == (2, 1, SPEC.sm_count - 3)
    assert workspace.put_bytes() == (nodes - 1) * rows_per_rank * k * 2


def test_the_gather_alone_spans_nodes_too():
    workspace, a = make_workspace(6, 9, 24, rank=2, nodes=3), integers(54, 24)
    prepare_copy(offer(workspace, a), workspace)()
    assert (workspace.put_bytes(), torch.equal(workspace.gathered(54), a)) == (2 * 9 * 24 * 2, True)


def test_a_rank_has_no_pointer_to_another_node():
    workspace = make_workspace(6, 8, 8, rank=4, nodes=2)
    for buffer in (workspace.buffer, workspace.signal_pad, workspace.network.signals):
        assert len(buffer.addresses) == 3


def test_shapes_may_change_and_the_call_counter_wrap():
    workspace = make_workspace(4, 40, 4104, nodes=2)
    set_epoch(workspace, 2**31 - 2)
    for rows_per_rank in (2, 2, 40):
        assert_exact(workspace, rows_per_rank, 8, chunk_kib=512)


def test_a_late_neighbour_is_named_by_its_rank_and_not_by_its_place_in_the_node():
    workspace = silence(make_workspace(4, 8, 16, rank=2, nodes=2, timeout_s=0.2), 1)
    run_fused(workspace, integers(32, 16), integers(8, 16))
    with pytest.raises(PeerTimeout, match="rank 3 to offer its shard"):
        workspace.fabric.synchronize()


def test_nothing_is_put_while_the_receiver_may_still_read_the_buffer():
    workspace = make_workspace(4, 64, 16, nodes=2, timeout_s=0.2)
    set_epoch(workspace, 2)
    nowhere = torch.zeros_like(workspace.network.signals.local)
    workspace.network.table[network.ROUTES.value + network.TARGET_SIGNALS.value] = nowhere.data_ptr()
    out = run_fused(workspace, integers(256, 16), integers(8, 16))
    with pytest.raises(PeerTimeout, match="rank 2, on another node, to finish its previous call"):
        workspace.fabric.synchronize()
    assert workspace.gathered(256)[128:].isnan().all() and out[128:].isnan().all()


@pytest.mark.skipif(not INTERPRETED, reason="calls device functions from the host")
def test_tiles_follow_the_shards_node_by_node_from_each_counterpart(monkeypatch):
    rows, arriving_block = [], inter_node.arriving_block

    def noting(exchange, size, turn, BLOCK_M):
        block = arriving_block(exchange, size, turn, BLOCK_M)
        rows.append(block.handle.data.item())
        return block

    monkeypatch.setattr("agg.kernels.portable.compute_role.arriving_block", noting)
    monkeypatch.setattr(inter_node, "_FEWEST_PUT_VECTORS", tl.constexpr(16))
    assert_exact(make_workspace(9, 16, 16, rank=4, nodes=3), 16, 8, block_m=16)
    assert rows == [4, 5, 3, 7, 8, 6, 1, 2, 0]
