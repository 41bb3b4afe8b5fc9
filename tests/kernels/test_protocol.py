"""What one call leaves to the next, and what happens when a peer never comes."""

import pytest
import torch

from agg.config.exchange_layout import Peer, PortableState, State
from agg.errors import PeerTimeout
from agg.kernels.protocol import arrivals
from agg.kernels.protocol.instructions import INTERPRETED
from agg.ops.ag_gemm.launch import all_gather_gemm_call
from tests.one_rank import OPTIONS, assert_exact, integers, make_workspace, offer, run_fused, set_epoch, silence


def test_one_workspace_serves_a_large_m_then_a_small_one_then_the_large_again():
    workspace = make_workspace(2, 128, 64)
    for rows_per_rank in (128, 16, 128):
        assert_exact(workspace, rows_per_rank, 8)


def test_the_call_counter_may_wrap():
    workspace = make_workspace(2, 8, 2048)
    set_epoch(workspace, 2**31 - 2)
    for _ in range(3):
        assert_exact(workspace, 8, 8, chunk_kib=8)
        assert workspace.launched().comm_ctas == OPTIONS.num_comm_sms
    assert workspace.state[State.EPOCH.value] == -(2**31) + 1


@pytest.mark.parametrize("silent", [False, True])
def test_a_call_leaves_every_counter_at_zero_even_when_it_is_aborted(silent):
    workspace = make_workspace(3, 70, 16, timeout_s=0.2 if silent else 20)
    if silent:
        silence(workspace, 1).turn.buffer = 1
    run_fused(workspace, integers(210, 16), integers(8, 16), split_tiles=2, split_parts=2, lockstep=True)
    state = workspace.state.cpu()
    assert state[: State.LINK_CLOCK].nonzero().tolist() == [[State.EPOCH]]
    assert not state[State.PARTS_STORED : PortableState.ROWS_PUT].any()


def test_calls_take_the_buffers_in_turn_and_one_that_repeats_a_buffer_skips_an_epoch():
    workspace, a, weight, out = make_workspace(2, 8, 16), integers(16, 16), integers(8, 16), integers(16, 8)
    shard, seen = integers(8, 16), []
    call = all_gather_gemm_call(shard, weight, out, workspace, OPTIONS)
    for launch in (call.bind(), call.bind(), call.bind_to(0), call.bind()):
        shard.copy_(offer(workspace, a))
        launch()
        holders = [buffer for buffer in (0, 1) if torch.equal(workspace.gathered(16, buffer=buffer), a)]
        seen.append((int(workspace.state[State.EPOCH.value]), workspace.turn.buffer, holders))
    assert seen == [(1, 1, [1]), (2, 0, [0]), (4, 0, [0]), (5, 1, [1])]


def test_a_peer_that_never_offers_its_shard_is_named_and_its_rows_are_poisoned():
    workspace = silence(make_workspace(3, 64, 16, timeout_s=0.2), 2)
    a, weight = integers(192, 16), integers(8, 16)
    out = run_fused(workspace, a, weight)
    with pytest.raises(PeerTimeout, match="rank 2 to offer its shard"):
        workspace.fabric.synchronize()
    assert out[128:].isnan().all()
    assert torch.equal(out[:64].double(), a[:64].double() @ weight.double().T)


def test_after_a_timeout_the_next_call_raises_it():
    workspace = silence(make_workspace(2, 8, 16, timeout_s=0.2), 1)
    run_fused(workspace, integers(16, 16), integers(8, 16))
    with pytest.raises(PeerTimeout):
        workspace.fabric.synchronize()
    with pytest.raises(PeerTimeout, match="rank 1"):
        run_fused(workspace, integers(16, 16), integers(8, 16))


def test_nothing_is_pushed_while_a_peer_may_still_read_the_buffer():
    """Rank 1 has begun call 1 and no other, so call 2 may go ahead and call 3 may not."""
    workspace = make_workspace(2, 8, 16, timeout_s=0.2)
    assert_exact(workspace, 8, 8)
    workspace.peers[:, 1, Peer.STARTED.value] = workspace.partial_sums.data_ptr()
    assert_exact(workspace, 8, 8)
    run_fused(workspace, integers(16, 16), integers(8, 16))
    with pytest.raises(PeerTimeout, match="rank 1 to finish its previous call"):
        workspace.fabric.synchronize()
    assert workspace.gathered(16).isnan().all()


@pytest.mark.skipif(not INTERPRETED, reason="replaces a device function; on a GPU, a slow link shows the same")
def test_a_tile_reads_each_segment_only_once_it_has_arrived(monkeypatch):
    workspace = make_workspace(2, 64, 2048)
    a, weight = integers(128, 2048), integers(8, 2048)
    polls = []

    def one_more_each_poll(call, first, down, segment, row_vectors):
        polls.append(len(polls) + 1)
        workspace.gathered(128)[64:] = a[64:].where(torch.arange(2048) < 512 * len(polls), torch.nan)
        return first * 0 + len(polls), first

    monkeypatch.setattr(arrivals, "_poll_pieces", one_more_each_poll)
    out = run_fused(workspace, a, weight, chunk_kib=64)
    assert polls == [1, 2, 3, 4]
    assert torch.equal(out.double(), a.double() @ weight.double().T)
