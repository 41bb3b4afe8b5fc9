"""GEMM + reduce-scatter, as one rank of many."""

from dataclasses import replace

import pytest
import torch

from agg.errors import PeerTimeout
from agg.kernels.protocol import call as protocol
from agg.ops.gemm_rs.launch import gemm_reduce_scatter
from agg.ops.gemm_rs.rules import ONLY_GATHERING
from tests.one_rank import DEVICE, OPTIONS, SPEC, integers, scatter_workspace


def run(workspace, a, weight, theirs, **options):
    """`theirs` has the peers' partial sums of this rank's rows, by rank."""
    fabric = workspace.fabric
    slots = [theirs[(fabric.rank - slot) % fabric.world] for slot in range(fabric.world)]
    fabric.emulate_peers(workspace.buffer, torch.cat(slots))
    workspace.gathered(workspace.max_rows).fill_(torch.nan)
    out = torch.full_like(theirs[0], torch.nan)
    gemm_reduce_scatter(a, weight, out, workspace, replace(OPTIONS, **ONLY_GATHERING | options))
    return out


def assert_exact(workspace, rows, k, transposed=False, **options):
    world, rank, n, dtype = workspace.fabric.world, workspace.fabric.rank, workspace.k, workspace.dtype
    a, theirs = integers(world * rows, k, dtype), integers(world * rows, n, dtype).chunk(world)
    weight = integers(k, n, dtype).T if transposed else integers(n, k, dtype)
    out = run(workspace, a, weight, theirs, **options)
    workspace.fabric.synchronize()
    partial = (a.double() @ weight.double().T).chunk(world)
    assert torch.equal(
        out.double(), partial[rank] + sum(theirs[peer].double() for peer in range(world) if peer != rank)
    )
    offered = workspace.gathered(world * rows).double().chunk(world)
    assert all(torch.equal(offered[slot], partial[(rank + slot) % world]) for slot in range(world))


@pytest.mark.parametrize(
    ("world", "rank", "rows", "n", "k"),
    [(1, 0, 5, 8, 8), (2, 1, 1, 8, 320), (3, 1, 129, 136, 24), (8, 5, 63, 264, 8)],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_its_own_rows_sum_is_exact_and_so_is_what_it_offers_its_peers(world, rank, rows, n, k, transposed):
    assert_exact(scatter_workspace(world, rows, n, rank=rank), rows, k, transposed)


@pytest.mark.parametrize("options", [{"rejoin": False}, {"num_comm_sms": SPEC.sm_count - 1, "group_m": 8}])
def test_the_sms_split_as_asked_on_a_paced_link_in_fp16(options):
    workspace = scatter_workspace(2, 200, 136, torch.float16, link="nvlink4")
    assert_exact(workspace, 200, 16, **options)
    assert workspace.launched().comm_ctas == options.get("num_comm_sms", OPTIONS.num_comm_sms)


def test_partial_sums_are_added_in_fp32_in_rank_order():
    """In rank order 2²⁴ swallows the 1 before it is cancelled, and only fp32 keeps 256 + 1 + 1."""
    workspace = scatter_workspace(4, 1, 8, rank=3)
    columns = [[2**24, 1, -(2**24), 0], [256, 1, 1, 0]] * 4
    theirs = torch.tensor(columns, dtype=torch.bfloat16, device=DEVICE).T.contiguous().chunk(4)
    assert run(workspace, 0 * integers(4, 8), integers(8, 8), theirs).tolist() == [[0, 258] * 4]


def test_shapes_may_change_and_the_call_counter_wrap():
    workspace = scatter_workspace(2, 130, 8)
    workspace.state[protocol.EPOCH.value] = 2**31 - 2
    workspace.signal_pad.local.view(torch.int32).fill_(2**31 - 2)
    for rows in (3, 130, 3):
        assert_exact(workspace, rows, 8)


def test_a_peer_that_never_offers_its_sums_is_named_and_the_output_poisoned():
    workspace, nowhere = (
        scatter_workspace(3, 70, 8, timeout_s=0.2),
        torch.zeros(64, dtype=torch.int32, device=DEVICE),
    )
    workspace.tile_flags.addresses[2] = nowhere.data_ptr()
    out = run(workspace, integers(210, 8), integers(8, 8), integers(210, 8).chunk(3))
    with pytest.raises(PeerTimeout, match="rank 2 to offer its partial sums"):
        workspace.fabric.synchronize()
    assert out.isnan().all()


def test_sums_are_not_overwritten_while_a_peer_may_still_read_the_last_ones():
    workspace = scatter_workspace(2, 8, 8, timeout_s=0.2)
    assert_exact(workspace, 8, 8)
    workspace.signal_pad.local.view(torch.int32).view(-1, 64)[protocol.PULLS_DONE.value, 1] -= 1
    run(workspace, integers(16, 8), integers(8, 8), integers(16, 8).chunk(2))
    with pytest.raises(PeerTimeout, match="rank 1 to finish its previous call"):
        workspace.fabric.synchronize()
    assert workspace.gathered(16).isnan().all()
