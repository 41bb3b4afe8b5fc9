"""What one call leaves to the next, and what happens when a peer never comes."""

import pytest
import torch

from agg.errors import PeerTimeout
from agg.kernels.protocol import call as protocol
from agg.kernels.protocol.instructions import INTERPRETED
from tests.one_rank import assert_exact, integers, make_workspace, run_fused


def test_one_workspace_serves_a_large_m_then_a_small_one_then_the_large_again():
    workspace = make_workspace(2, 128, 64)
    for rows_per_rank in (128, 16, 128):
        assert_exact(workspace, rows_per_rank, 8)


def test_the_call_counter_may_wrap():
    workspace = make_workspace(2, 8, 2048)
    last = 2**31 - 2
    workspace.state[protocol.EPOCH.value] = last
    workspace.signal_pad.local.view(torch.int32).fill_(last)
    for _ in range(3):
        assert_exact(workspace, 8, 8, chunk_kib=8)
    assert workspace.state[protocol.EPOCH.value] == -(2**31) + 1


def test_a_peer_that_never_offers_its_shard_is_named_and_its_rows_are_poisoned():
    workspace = make_workspace(3, 64, 16, timeout_s=0.2, silent=2)
    a, weight = integers(192, 16), integers(8, 16)
    out = run_fused(workspace, a, weight)
    with pytest.raises(PeerTimeout, match="rank 2 to offer its shard"):
        workspace.fabric.synchronize()
    assert out[128:].isnan().all()
    assert torch.equal(out[:64].double(), a[:64].double() @ weight.double().T)


def test_after_a_timeout_the_next_call_raises_it():
    workspace = make_workspace(2, 8, 16, timeout_s=0.2, silent=1)
    run_fused(workspace, integers(16, 16), integers(8, 16))
    with pytest.raises(PeerTimeout):
        workspace.fabric.synchronize()
    with pytest.raises(PeerTimeout, match="rank 1"):
        run_fused(workspace, integers(16, 16), integers(8, 16))


def test_a_shard_is_not_overwritten_while_a_peer_may_still_read_the_last_one():
    workspace = make_workspace(2, 8, 16, timeout_s=0.2)
    assert_exact(workspace, 8, 8)
    flags = workspace.signal_pad.local.view(torch.int32).view(-1, 64)
    flags[protocol.PULLS_DONE.value, 1] -= 1
    run_fused(workspace, integers(16, 16), integers(8, 16))
    with pytest.raises(PeerTimeout, match="rank 1 to finish its previous call"):
        workspace.fabric.synchronize()
    assert workspace.gathered(16).isnan().all()


@pytest.mark.skipif(not INTERPRETED, reason="replaces a device function; on a GPU, a slow link shows the same")
def test_a_tile_reads_each_segment_only_once_it_has_arrived(monkeypatch):
    workspace = make_workspace(2, 64, 2048)
    a, weight = integers(128, 2048), integers(8, 2048)
    polls = []

    def one_more_each_poll(call, block, rows):
        polls.append(len(polls) + 1)
        workspace.gathered(128)[64:] = a[64:].where(torch.arange(2048) < 512 * len(polls), torch.nan)
        return rows * 0 + len(polls)

    monkeypatch.setattr(protocol, "_segments_arrived", one_more_each_poll)
    out = run_fused(workspace, a, weight, chunk_kib=64)
    assert polls == [1, 2, 3, 4]
    assert torch.equal(out.double(), a.double() @ weight.double().T)
