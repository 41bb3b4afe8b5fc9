"""GEMM + all-reduce on a Hopper GPU, from the plainest call on. Tests share binaries, and each adds one thing."""

import time

import pytest
import torch

from agg.benchmark.measure.tracing import decode_trace_events
from agg.config.backends import ONE_SHOT, TWO_SHOT
from agg.config.exchange_layout import State
from agg.errors import KernelTimeout
from agg.ops.gemm_ar.epilogue import PLAIN_SUM, AfterSum
from agg.ops.gemm_ar.launch import gemm_all_reduce, gemm_all_reduce_call, trace_slots
from agg.ops.gemm_ar.rules import GEMM_AR
from tests.commands import agg
from tests.gpu.test_placements import BRIEF, passed
from tests.kernels.sm90.test_products import LARGE, SMALL, assert_gathers, assert_scatters, chosen
from tests.kernels.test_all_reduce import either, mirrored, with_and_without_inboxes, workspace_for
from tests.one_rank import DEVICE, SPEC, integers, poison, scatter_workspace, set_epoch, silence

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(SPEC.arch != 90, reason="needs sm_90")]
# World, rank, M, N and K: one row, a warp's rows and one more, padding, tiles that span shards, several levels.
SHAPES = [(8, 7, 1, 8, 8), (8, 0, 1, 4096, 512), (8, 3, 17, 264, 1208), (5, 4, 67, 1096, 72), (64, 37, 3, 264, 8)]
TALL = {ONE_SHOT: [(8, 2, 200, 520, 72)], TWO_SHOT: [(8, 2, 1024, 520, 72), (8, 5, 2501, 520, 8)]}
SLOW_LINK = {"link": "5GB/s", "latency_us": 20}


def options_for(workspace, a, weight, algorithm, options):
    return chosen(workspace, GEMM_AR, (len(a), *weight.shape), {"algorithm": algorithm, **options})


def run(workspace, a, weight, algorithm, options, after=PLAIN_SUM):
    poison(workspace)
    out = torch.full((len(a), len(weight)), 7, dtype=a.dtype, device=DEVICE)
    gemm_all_reduce(a, weight, out, workspace, options_for(workspace, a, weight, algorithm, options), after)
    return out


def assert_exact(workspace, m, k, algorithm, options):
    """And that the call leaves the inboxes and counters as the next one needs them."""
    a, weight = integers(m, k, workspace.dtype), integers(workspace.k, k, workspace.dtype)
    out = run(workspace, a, weight, algorithm, options)
    workspace.fabric.synchronize()
    assert torch.equal(out, mirrored(algorithm, workspace.fabric.world, a, weight).to(out.dtype))
    assert not any(inbox.any() for inbox in workspace.inboxes)
    assert not workspace.state[[State.TICKETS.value, State.NEXT_CHUNK.value, State.NEXT_TILE.value]].any()


def with_everything(m, n):
    """In fp16, with a transposed weight."""
    a, weight, residual, bias = (integers(*size, torch.float16) for size in ((m, 8), (8, n), (m, n), (1, n)))
    gain = torch.randn(n, device=DEVICE).half()
    return a, weight.T, AfterSum(bias[0], residual, gain, torch.empty_like(residual), eps=0.5)


@with_and_without_inboxes
@either
@pytest.mark.parametrize(
    "options",
    [SMALL, LARGE | {"group_m": 8}, SMALL | {"num_comm_sms": 1, "rejoin": False}],
    ids=["small", "large", "sms"],
)
def test_the_sum_is_exact_at_any_m_with_the_split_that_was_asked_for(options, algorithm, inboxes):
    for world, rank, m, n, k in SHAPES + TALL[algorithm]:
        workspace = workspace_for(algorithm, world, m, n, inboxes=inboxes, rank=rank, timeout_s=2)
        for _ in range(3):
            assert_exact(workspace, m, k, algorithm, options)
        assert workspace.launched().comm_ctas == options.get("num_comm_sms", 0)


@with_and_without_inboxes
@either
def test_the_bias_and_the_residual_are_added_once_and_the_norm_is_of_whole_rows(algorithm, inboxes):
    """Behind a link. Rows in one part, in many, in parts of several steps, and too many rows for parts."""
    for m, n in ((1, 8), (3, 4104), (2, 33000), (600, 1032)):
        workspace = workspace_for(algorithm, 8, m, n, torch.float16, inboxes=inboxes, rank=3, **SLOW_LINK)
        a, weight, after = with_everything(m, n)
        hidden = mirrored(algorithm, 8, a, weight) + after.bias + after.residual
        assert torch.equal(run(workspace, a, weight, algorithm, SMALL, after).double(), hidden)
        normed = torch.nn.functional.rms_norm(hidden, [n], after.norm_weight.double(), eps=0.5)
        torch.testing.assert_close(after.normed.double(), normed, rtol=2**-11 + 1e-6, atol=2**-24)


@either
def test_a_call_repeats_bit_for_bit_whichever_warps_serve_it(algorithm):
    workspace, results = workspace_for(algorithm, 8, 90, 4104, torch.float16, **SLOW_LINK), []
    a, weight, after = with_everything(90, 4104)
    a.normal_()
    for call in range(6):
        out = run(workspace, a, weight, algorithm, SMALL | {"rejoin": call % 2 == 0}, after)
        results.append(torch.cat([out, after.normed]).view(torch.int16))
    assert all(torch.equal(results[0], other) for other in results[1:])


@with_and_without_inboxes
@either
def test_nan_infinities_and_negative_zero_arrive_as_they_are(algorithm, inboxes):
    """−2⁻³⁰ is −0.0 in fp16. Five ranks are added as eight, and the NaN has every bit set."""
    a, weight, after = with_everything(5, 8)
    a.zero_()[:, 0] = 2**-10
    weight.zero_()[:6, 0] = torch.tensor([0, torch.inf, -torch.inf, -(2**-20), 0, 2**10])
    weight.view(torch.int16)[0, 0] = -1
    after.bias.fill_(-0.0), after.residual.fill_(-0.0)
    workspace = workspace_for(algorithm, 5, 5, 8, torch.float16, inboxes=inboxes, **SLOW_LINK)
    rows = run(workspace, a, weight, algorithm, SMALL, after).tolist()
    assert [list(map(str, row[:6])) for row in rows] == [["nan", "inf", "-inf", "-0.0", "0.0", "5.0"]] * 5


def test_partial_sums_are_added_in_fp32_in_rank_order():
    """In rank order 2²⁴ swallows the 1 before it is cancelled, and only fp32 keeps 256 + 1 + 1."""
    columns = [[2**24, 1, -(2**24), 0, 0], [256, 1, 0, 0, 1]] * 4
    partials, weight = torch.tensor(columns, device=DEVICE).T.contiguous(), torch.eye(8, device=DEVICE)
    out = run(workspace_for(TWO_SHOT, 5, 5, 8, rank=3), partials.bfloat16(), weight.bfloat16(), TWO_SHOT, SMALL)
    assert out.tolist() == [[0, 258] * 4] * 5


@pytest.mark.parametrize("epoch", [2**31 - 3, -3])
def test_algorithms_operators_and_back_ends_take_turns_while_the_epoch_wraps(epoch):
    workspace, portable = scatter_workspace(8, 70, 520), {"backend": "portable", "block_m": 64, "block_n": 128}
    set_epoch(workspace, epoch)
    for call in range(12):
        workspace.turn.buffer ^= call % 5 == 4
        assert_exact(workspace, 70 - call, 8, (TWO_SHOT, ONE_SHOT)[call % 2], portable if call % 3 == 2 else SMALL)
        if call % 4 == 3:
            (assert_gathers if call == 7 else assert_scatters)(workspace, 560, 264, LARGE)


@with_and_without_inboxes
@either
@pytest.mark.parametrize("calls_before", [0, 2])
def test_a_silent_peer_is_named_and_both_outputs_are_poisoned_from_then_on(algorithm, inboxes, calls_before):
    """After some calls it is the wait for its buffer that expires, and before any the wait for its pushes."""
    workspace = workspace_for(algorithm, 8, 9, 4104, torch.float16, inboxes=inboxes, timeout_s=0.1, **SLOW_LINK)
    set_epoch(workspace, calls_before)
    workspace.started[5] = 0
    (a, weight, after), out = with_everything(9, 4104), integers(9, 4104, torch.float16)
    options = options_for(workspace, a, weight, algorithm, SMALL)
    launch = gemm_all_reduce_call(a, weight, out, silence(workspace, 5), options, after=after).bind()
    for _ in range(3):
        out.zero_(), after.normed.zero_(), launch()
        assert out.isnan().all() and after.normed.isnan().all()
    with pytest.raises(KernelTimeout, match="rank 5"):
        workspace.fabric.synchronize()


@with_and_without_inboxes
@pytest.mark.parametrize(("algorithm", "sent_rows", "hops"), [(ONE_SHOT, 7 * 20, 1), (TWO_SHOT, 2 * 7 * 3, 2)])
def test_the_emulated_link_charges_every_byte_and_hop(algorithm, sent_rows, hops, inboxes):
    """A row of 528 bytes takes this link 0.528 ms."""
    workspace = workspace_for(
        algorithm, 8, 20, 264, torch.float16, inboxes=inboxes, link="1MB/s", latency_us=50_000
    )
    a, weight, after = with_everything(20, 264)
    for _ in range(2):
        began = time.monotonic()
        run(workspace, a, weight, algorithm, SMALL, after)
        workspace.fabric.synchronize()
    # The second shot's first bytes may cross while the first shot's last are on their way.
    assert time.monotonic() - began > max(sent_rows * 0.528e-3 + 0.05, hops * 0.05)


@either
def test_a_graph_of_one_call_replays_on_new_rows(algorithm):
    workspace, a, weight, out = workspace_for(algorithm, 8, 9, 264), *map(integers, (9, 264, 9), (72, 72, 264))
    options = options_for(workspace, a, weight, algorithm, SMALL)
    launch = gemm_all_reduce_call(a, weight, out, workspace, options).bind()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch()
    for _ in range(3):
        a.copy_(integers(9, 72))
        graph.replay()
        assert torch.equal(out, mirrored(algorithm, 8, a, weight).bfloat16())


def test_a_trace_shows_every_cta_multiply_and_then_add():
    workspace, a, weight, out = workspace_for(ONE_SHOT, 8, 9, 264), *map(integers, (9, 264, 9), (72, 72, 264))
    options = options_for(workspace, a, weight, ONE_SHOT, SMALL)
    events = torch.zeros(trace_slots(out, workspace, options), dtype=torch.int64, device=DEVICE)
    gemm_all_reduce_call(a, weight, out, workspace, options, events).bind()()
    assert [span.activity for span in decode_trace_events(events)] == ["compute", "sum"] * SPEC.sm_count


@either
@pytest.mark.parametrize("worlds", [(1, 2), (3, 4)], ids=str)
def test_small_worlds_which_add_more_rows_at_once(worlds, algorithm):
    for world in worlds:
        for inboxes in (True, False):
            workspace = workspace_for(algorithm, world, 83, 1096, inboxes=inboxes, rank=world - 1, timeout_s=2)
            assert_exact(workspace, 83, 72, algorithm, SMALL)


@pytest.mark.xdist_group("gpu")
def test_real_ranks_get_the_same_bits_over_calls_back_to_back(tmp_path):
    """The last shape fits no inbox."""
    flags = (
        "--op gemm-ar --placement shared --world 3 --shapes 1x4096x512,67x1096x72,1201x4104x72 --epilogue rmsnorm "
        "--impls fused,gemm --check-calls 64 --option backend=sm90 --option algorithm=one-shot,two-shot "
        "--option block_m=64 --option block_n=128"
    )
    rows = passed(agg("sweep", *flags.split(), *BRIEF, cwd=tmp_path), tmp_path)
    assert [row["options"]["backend"] for row in rows] == ["sm90"] * 6
