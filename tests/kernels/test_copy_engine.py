"""All-gather + GEMM whose rows the driver copies. The stress and the doctor run it between real ranks."""

import time
from dataclasses import replace

import pytest
import torch
import triton.language as tl

from agg.config.exchange_layout import Peer, State
from agg.config.options import KernelOptions
from agg.errors import PeerTimeout
from agg.kernels.portable import copy_engine
from agg.kernels.protocol.instructions import INTERPRETED
from agg.ops.ag_gemm.launch import all_gather_gemm, all_gather_gemm_call
from tests.kernels.test_fp8 import FP8, powers_of_two, product
from tests.one_rank import OPTIONS, SPEC, assert_exact, integers, make_workspace, offer, run_fused

COPIES = {"mechanism": "copy-engine", "num_comm_sms": 0}


def test_bands_of_a_ragged_shard_land_between_calls_of_another_mechanism_and_no_cta_communicates():
    workspace = make_workspace(3, 19, 520, rank=1)
    assert_exact(workspace, 3, 8)
    assert_exact(workspace, 19, 8, chunk_kib=1, **COPIES)
    launched = workspace.launched()
    assert (launched.comm_ctas, launched.compute_ctas) == (0, SPEC.sm_count - 1)
    assert workspace.state[: State.LINK_CLOCK].nonzero().tolist() == [[State.EPOCH]]
    assert workspace.state[State.EPOCH.value] == 2


def test_each_row_of_fp8_keeps_its_own_scale():
    a, weight, by_row, by_column = integers(18, 16), integers(8, 16), powers_of_two(18), powers_of_two(8)
    out = product(make_workspace(2, 9, 16, FP8, rank=1), a.to(FP8), weight.to(FP8), by_row, by_column, **COPIES)
    assert torch.equal(out, a.double() @ weight.double().T * by_row * by_column.T)


@pytest.mark.skipif(not INTERPRETED, reason="replaces a device function")
def test_a_rate_limited_link_charges_every_band_its_bytes_and_its_latency(monkeypatch):
    """Bands of 8 and 4 rows of 128 bytes, to two peers, at 1 µs a byte."""
    workspace, dues_ns = make_workspace(3, 12, 64, link="1MB/s", latency_us=7), []
    monkeypatch.setattr(copy_engine, "now_ns", lambda: tl.full((), 10**6, tl.int64))
    monkeypatch.setattr(
        copy_engine, "wait_for_time", lambda due, *_: dues_ns.append(due.handle.data.item()) or True
    )
    assert_exact(workspace, 12, 8, chunk_kib=1, **COPIES)
    assert [due // 1000 - 1000 for due in dues_ns] == [1024 + 7, 2048 + 7, 2560 + 7, 3072 + 7]


def test_a_peer_that_may_still_read_the_buffer_is_named_and_loses_the_flags_of_what_is_overwritten():
    workspace = make_workspace(2, 8, 16, timeout_s=0.05)
    workspace.peers[:, 1, Peer.STARTED.value] = workspace.partial_sums.data_ptr()
    workspace.turn.buffer = 1
    workspace.flags[0].fill_(7)
    out = run_fused(workspace, integers(16, 16), integers(8, 16), **COPIES)
    with pytest.raises(PeerTimeout, match="rank 1 to finish its previous call"):
        workspace.fabric.synchronize()
    assert out[8:].isnan().all() and not workspace.flags[0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("link", ["hbm", "host", "nvlink4"])
@pytest.mark.parametrize("backend", ["portable", "auto"])
def test_a_graph_replays_with_new_rows(link, backend):
    """On `host` a copy engine really runs beside the GEMM."""
    workspace = make_workspace(4, 300, 2056, link=link)
    options = KernelOptions(mechanism="copy-engine", chunk_kib=256, backend=backend)
    shard, weight, out = integers(300, 2056), integers(264, 2056), integers(1200, 264)
    for _ in range(2):
        all_gather_gemm(shard, weight, out, workspace, options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        all_gather_gemm(shard, weight, out, workspace, options)
    for call in (graph.replay, graph.replay, lambda: all_gather_gemm(shard, weight, out, workspace, options)):
        shard.copy_(offer(workspace, a := integers(1200, 2056)))
        call()
        workspace.fabric.synchronize()
        assert torch.equal(out.double(), a.double() @ weight.double().T)


@pytest.mark.gpu
def test_a_call_takes_at_least_the_links_time():
    """Three shards of 1 MiB at 100 MB/s, and 20 ms of latency."""
    workspace = make_workspace(4, 512, 1024, link="100MB/s", latency_us=20_000)
    operands = integers(512, 1024), integers(8, 1024), integers(2048, 8)
    launch = all_gather_gemm_call(*operands, workspace, replace(OPTIONS, **COPIES)).bind()
    workspace.fabric.synchronize()
    started = time.perf_counter()
    launch()
    workspace.fabric.synchronize()
    assert time.perf_counter() - started > 0.0314 + 0.020
