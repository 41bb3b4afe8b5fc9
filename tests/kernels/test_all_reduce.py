"""GEMM + all-reduce, as one rank of many."""

import time
from dataclasses import replace

import pytest
import torch

from agg.config.backends import ALGORITHMS, ONE_SHOT, TWO_SHOT
from agg.config.options import KernelOptions
from agg.errors import BadInput, KernelTimeout
from agg.kernels.portable import gemm_rs
from agg.kernels.portable.gemm_ar import one_shot
from agg.kernels.protocol.emulated_link import book_link
from agg.kernels.protocol.instructions import INTERPRETED
from agg.ops.gemm_ar.defaults import rows_needed
from agg.ops.gemm_ar.epilogue import PLAIN_SUM, AfterSum
from agg.ops.gemm_ar.launch import gemm_all_reduce
from agg.ops.gemm_rs.rules import ONLY_GATHERING
from tests.one_rank import DEVICE, OPTIONS, integers, poison, scatter_workspace, set_epoch, silence

either = pytest.mark.parametrize("algorithm", ALGORITHMS)
with_and_without_inboxes = pytest.mark.parametrize("inboxes", [True, False], ids=["inboxes", "flags"])


def workspace_for(algorithm, world, m, n, dtype=torch.bfloat16, inboxes=True, **fabric):
    """Without `inboxes`, a call of any size goes as a large one does."""
    workspace = scatter_workspace(world, rows_needed(algorithm, m, world) // world, n, dtype, **fabric)
    workspace.inboxes = tuple(inbox if inboxes else inbox[:0] for inbox in workspace.inboxes)
    return workspace


def run(workspace, a, weight, algorithm, after=PLAIN_SUM, **options):
    poison(workspace)
    out = torch.full((len(a), len(weight)), 7, dtype=a.dtype, device=DEVICE)
    options = replace(OPTIONS, algorithm=algorithm, **ONLY_GATHERING | options)
    gemm_all_reduce(a, weight, out, workspace, options, after)
    return out


def mirrored(algorithm, world, a, weight):
    """Whatever this rank pushes to an emulated peer comes back as that peer's."""
    partial = a.double() @ weight.double().T
    if algorithm == ONE_SHOT:
        return world * partial
    padded = torch.nn.functional.pad(partial, (0, 0, 0, -len(a) % world))
    return sum(padded.chunk(world)).repeat(world, 1)[: len(a)]


def assert_exact(workspace, m, algorithm, k=8, **options):
    a, weight = integers(m, k, workspace.dtype), integers(workspace.k, k, workspace.dtype)
    out = run(workspace, a, weight, algorithm, **options)
    workspace.fabric.synchronize()
    assert torch.equal(out.double(), mirrored(algorithm, workspace.fabric.world, a, weight))
    assert not any(inbox.any() for inbox in workspace.inboxes)


@with_and_without_inboxes
@pytest.mark.parametrize(
    ("algorithm", "world", "rank", "m", "n", "options"),
    [
        (ONE_SHOT, 1, 0, 2, 8, {}),
        (ONE_SHOT, 2, 1, 66, 136, {"rejoin": False}),
        (ONE_SHOT, 9, 7, 1, 1032, {"block_n": 256, "num_warps": 8}),
        (TWO_SHOT, 1, 0, 5, 8, {}),
        (TWO_SHOT, 9, 7, 1, 8, {}),
        (TWO_SHOT, 3, 1, 68, 136, {"rejoin": False}),
        (TWO_SHOT, 2, 1, 83, 1032, {"block_m": 128, "block_n": 256, "num_warps": 8}),
    ],
)
def test_the_sum_is_exact_at_any_m(algorithm, world, rank, m, n, options, inboxes):
    workspace = workspace_for(algorithm, world, m, n, inboxes=inboxes, rank=rank)
    assert_exact(workspace, m, algorithm, block_k=16, **options)
    assert workspace.launched().comm_ctas == OPTIONS.num_comm_sms


@with_and_without_inboxes
@either
def test_the_bias_and_the_residual_are_added_once_and_the_norm_is_of_whole_rows(algorithm, inboxes):
    m, n = (1, 4104) if algorithm == ONE_SHOT else (3, 1032)
    workspace = workspace_for(algorithm, 2, m, n, torch.float16, inboxes)
    a, weight, residual = (
        integers(m, 8, torch.float16),
        integers(8, n, torch.float16).T,
        integers(m, n, torch.float16),
    )
    bias, norm_weight = integers(1, n, torch.float16)[0], torch.randn(n, device=DEVICE).half()
    after = AfterSum(bias, residual, norm_weight, torch.empty_like(residual), eps=0.5)
    out = run(workspace, a, weight, algorithm, after, block_n=256, block_k=16, num_warps=8)
    hidden = mirrored(algorithm, 2, a, weight) + bias + residual
    assert torch.equal(out.double(), hidden)
    normed = torch.nn.functional.rms_norm(hidden, [n], norm_weight.double(), eps=0.5)
    torch.testing.assert_close(after.normed.double(), normed, rtol=2**-11 + 1e-6, atol=2**-24)


def test_partial_sums_are_added_in_fp32_in_rank_order():
    """In rank order 2²⁴ swallows the 1 before it is cancelled, and only fp32 keeps 256 + 1 + 1."""
    partials = torch.tensor([[2**24, 1, -(2**24), 0], [256, 1, 1, 0]] * 4, device=DEVICE).bfloat16().T.contiguous()
    out = run(workspace_for(TWO_SHOT, 4, 4, 8, rank=3), partials, torch.eye(8, device=DEVICE).bfloat16(), TWO_SHOT)
    assert out.tolist() == [[0, 258] * 4] * 4


@with_and_without_inboxes
@either
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_infinities_and_negative_zero_arrive_as_they_are(algorithm, inboxes):
    """−2⁻³⁰ is −0.0 in fp16. The NaN has every bit set, whose complement is what an empty inbox holds."""
    a, weight = (torch.zeros(rows, 8, dtype=torch.float16, device=DEVICE) for rows in (2, 8))
    a[:, 0] = 2**-10
    weight[:6, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, -(2**-20), 0, 2**10])
    weight.view(torch.int16)[0, 0] = -1
    out = run(workspace_for(algorithm, 2, 2, 8, torch.float16, inboxes), a, weight, algorithm)
    assert [list(map(str, row[:6])) for row in out.tolist()] == [["nan", "inf", "-inf", "-0.0", "0.0", "2.0"]] * 2


@pytest.mark.parametrize("epoch", [2**31 - 3, -3])
def test_shapes_and_algorithms_may_change_and_the_epoch_wrap(epoch):
    workspace = scatter_workspace(2, 3, 8)
    set_epoch(workspace, epoch)
    for m, algorithm in ((1, ONE_SHOT), (6, TWO_SHOT), (1, TWO_SHOT), (2, ONE_SHOT)):
        assert_exact(workspace, m, algorithm)


def test_a_call_after_two_shots_waits_for_no_peer_to_begin_it():
    """The peer has begun only the first call. The second pushes its sums all the same, and waits for the peer's."""
    workspace = workspace_for(TWO_SHOT, 2, 2, 8, timeout_s=0.1)
    assert_exact(workspace, 2, TWO_SHOT)
    run(silence(workspace, 1), integers(2, 8), integers(8, 8), TWO_SHOT)
    with pytest.raises(KernelTimeout, match="rank 1 to offer its"):
        workspace.fabric.synchronize()


@with_and_without_inboxes
@either
def test_a_peer_that_never_begins_is_named_and_both_outputs_are_poisoned(algorithm, inboxes):
    workspace = silence(workspace_for(algorithm, 3, 4, 8, inboxes=inboxes, timeout_s=0.1), 2)
    after = AfterSum(norm_weight=integers(1, 8)[0], normed=integers(4, 8))
    out = run(workspace, integers(4, 8), integers(8, 8), algorithm, after)
    with pytest.raises(KernelTimeout, match="rank 2 to offer its"):
        workspace.fabric.synchronize()
    assert out.isnan().all() and after.normed.isnan().all()


@either
def test_what_an_abort_has_left_in_the_inboxes_is_never_taken_for_a_sum(algorithm):
    workspace = workspace_for(algorithm, 2, 2, 8)
    workspace.fabric.abort_flag.raised.fill_(1)
    for inbox in workspace.inboxes:
        inbox.fill_(0xC0)
    assert run(workspace, integers(2, 8), integers(8, 8), algorithm).isnan().all()


@pytest.mark.parametrize(("algorithm", "flags"), [(ONE_SHOT, 0), (TWO_SHOT, 2)])
def test_a_shot_through_an_inbox_sets_no_flag(algorithm, flags):
    """The first of two shots has one for each rank."""
    workspace = workspace_for(algorithm, 2, 2, 8)
    assert_exact(workspace, 2, algorithm)
    assert sum(int(of_buffer.count_nonzero()) for of_buffer in workspace.flags) == flags


@pytest.mark.parametrize(("algorithm", "sent_rows", "hops"), [(ONE_SHOT, 3 * 3, 1), (TWO_SHOT, 2 * 3 * 1, 2)])
def test_the_emulated_link_charges_every_byte_and_hop(algorithm, sent_rows, hops, monkeypatch):
    """3 rows of 16 bytes on 4 ranks, which two shots pad to a row each. Only the interpreter shows the bookings."""
    booked = []
    for module in (gemm_rs, one_shot) if INTERPRETED else ():
        spy = lambda link, size: booked.append(size.handle.data.item()) or book_link(link, size)  # noqa: E731
        monkeypatch.setattr(module, "book_link", spy)
    workspace = workspace_for(algorithm, 4, 3, 8, link="nvlink4", latency_us=500_000)
    if not INTERPRETED:
        assert_exact(workspace, 3, algorithm)
    began = time.monotonic()
    assert_exact(workspace, 3, algorithm)
    assert time.monotonic() - began > hops * 0.5
    assert (len(booked), sum(booked)) == ((hops, sent_rows * 16) if INTERPRETED else (0, 0))


def test_without_room_for_one_shot_it_takes_two_unless_one_is_asked_for():
    workspace, a, weight, out = scatter_workspace(2, 1, 8), integers(2, 8), integers(8, 8), integers(2, 8)
    gemm_all_reduce(a, weight, out, workspace, KernelOptions())
    assert torch.equal(out.double(), mirrored(TWO_SHOT, 2, a, weight))
    with pytest.raises(BadInput, match="one-shot needs max_rows = 4, and the workspace has 2"):
        gemm_all_reduce(a, weight, out, workspace, KernelOptions(algorithm=ONE_SHOT))
