"""GEMM + reduce-scatter through an inbox, as one rank of many. Those on sm90 need a Hopper GPU."""

import time

import pytest
import torch

from agg.errors import BadInput, KernelTimeout
from agg.kernels.portable import gemm_rs
from agg.kernels.protocol.emulated_link import book_link
from agg.kernels.protocol.instructions import INTERPRETED
from agg.ops.gemm_rs.launch import gemm_reduce_scatter_call
from agg.ops.gemm_rs.rules import GEMM_RS
from agg.ops.operands import Scales
from tests.kernels.sm90 import test_products as on_hopper
from tests.one_rank import DEVICE, integers, scatter_workspace, set_epoch, silence

PORTABLE = {"backend": "portable", "block_m": 64, "block_n": 128, "block_k": 32, "num_comm_sms": 2}
SLOW_LINK = {"link": "nvlink4", "latency_us": 2.5}
on_both = pytest.mark.parametrize(
    "options",
    [pytest.param(PORTABLE, id="portable"), pytest.param(on_hopper.SMALL, id="sm90", marks=on_hopper.pytestmark)],
)


def run(workspace, a, weight, options, scales=None):
    return on_hopper.scattered_product(workspace, a, weight, {"flags_in_data": True} | options, scales)


def assert_exact(workspace, rows, k, options):
    """And that the call leaves the inboxes empty."""
    on_hopper.assert_scatters(workspace, workspace.fabric.world * rows, k, {"flags_in_data": True} | options)
    assert not any(inbox.any() for inbox in workspace.inboxes)


@pytest.mark.parametrize(("world", "rank", "rows", "n"), [(1, 0, 5, 8), (2, 1, 35, 136), (9, 5, 3, 8)])
def test_the_sum_is_exact_and_no_flag_is_set(world, rank, rows, n):
    workspace = scatter_workspace(world, rows, n, rank=rank)
    assert_exact(workspace, rows, 8, PORTABLE)
    assert not any(flags.any() for flags in workspace.flags)


@pytest.mark.parametrize("options", [pytest.param(one, marks=on_hopper.pytestmark) for one in on_hopper.OPTIONS])
@pytest.mark.parametrize("link", [{}, SLOW_LINK], ids=["hbm", "nvlink4"])
def test_on_sm90_the_sum_is_exact_on_ragged_shapes(options, link):
    for world, rank, rows, n, k in [*on_hopper.SHAPES[:2], (8, 3, 70, 1096, 72), (64, 5, 3, 264, 72)]:
        workspace = scatter_workspace(world, rows, n, rank=rank, timeout_s=2, **link)
        for _ in range(3):
            assert_exact(workspace, rows, k, options)
        assert not any(flags.any() for flags in workspace.flags)


@pytest.mark.parametrize("world", [pytest.param(world, marks=on_hopper.pytestmark) for world in (1, 2, 3)])
def test_on_sm90_small_worlds_add_more_rows_at_once(world):
    assert_exact(scatter_workspace(world, 83, 520, rank=world - 1, timeout_s=2), 83, 72, on_hopper.SMALL)


@on_both
def test_calls_with_and_without_take_turns_while_the_epoch_wraps(options):
    workspace = scatter_workspace(2, 3, 8)
    set_epoch(workspace, -2)
    for rows, inbox in ((3, True), (2, False), (1, True), (3, True)):
        assert_exact(workspace, rows, 8, options | {"flags_in_data": inbox})


@on_both
def test_the_bits_are_those_of_a_call_with_flags(options):
    """By row: the order of the sum, −0.0s, an infinity, and the NaN whose complement an empty inbox holds."""
    a, weight = torch.zeros(4, 4, 8, dtype=torch.float16), torch.zeros(8, 8, dtype=torch.float16)
    weight[0, 0], weight[1, 0] = 1, 2**-15
    a[:, 0, 0], a[:, 1, 0], a[2, 2, 0] = torch.tensor([2**15, 2**-10, -(2**15), 1]), -(2**-15), torch.inf
    a.view(torch.int16)[1, 3, 0] = -1
    operands = scatter_workspace(4, 4, 8, torch.float16, timeout_s=2), a.view(16, 8).to(DEVICE), weight.to(DEVICE)
    out, flagged = (run(*operands, options | {"flags_in_data": inbox}) for inbox in (True, False))
    operands[0].fabric.synchronize()
    assert out[:3, 0].tolist() == [1, -(2**-13), torch.inf] and out[3].isnan().all()
    assert torch.equal(out[:3, :2].view(torch.int16), flagged[:3, :2].view(torch.int16))


@on_both
def test_in_fp8_each_row_keeps_its_own_scale(options):
    workspace = scatter_workspace(8, 2, 16, on_hopper.FP8, rank=1)
    a, weight = (integers(16, 64).to(workspace.dtype) for _ in range(2))
    scales = Scales(*2.0 ** torch.randint(-2, 3, (2, 16, 1), device=DEVICE))
    partial = a.double() @ weight.double().T * scales.a * scales.weight.T
    assert torch.equal(run(workspace, a, weight, options, scales), sum(partial.chunk(8)).bfloat16())


@on_both
def test_a_silent_peer_is_named_and_what_the_abort_has_left_is_never_taken_for_a_sum(options):
    workspace, a, weight = silence(scatter_workspace(8, 1, 8, timeout_s=0.1), 5), integers(8, 8), integers(8, 8)
    chosen = on_hopper.chosen(workspace, GEMM_RS, (8, 8, 8), options | {"flags_in_data": True})
    outs = torch.zeros(2, 1, 8, dtype=a.dtype, device=DEVICE)
    first, second = (gemm_reduce_scatter_call(a, weight, out, workspace, chosen) for out in outs)
    first.bind()()
    for inbox in workspace.inboxes:
        inbox.fill_(0xC0)
    second.bind()()
    with pytest.raises(KernelTimeout, match="rank 5 to offer its partial sums"):
        workspace.fabric.synchronize()
    assert outs.isnan().all()


@on_both
def test_the_emulated_link_charges_every_byte_and_its_latency(options, monkeypatch):
    """3 rows of 16 bytes go to each of 7 peers. Only the interpreter shows the bookings."""
    booked, workspace = [], scatter_workspace(8, 3, 8, link="nvlink4", latency_us=300_000)
    if INTERPRETED:
        spy = lambda link, size: booked.append(size.handle.data.item()) or book_link(link, size)  # noqa: E731
        monkeypatch.setattr(gemm_rs, "book_link", spy)
    else:
        assert_exact(workspace, 3, 8, options)
    began = time.monotonic()
    assert_exact(workspace, 3, 8, options)
    assert time.monotonic() - began > 0.3
    assert booked == [7 * 3 * 16] * INTERPRETED


def test_a_call_that_the_workspaces_inbox_does_not_hold_is_refused():
    workspace = scatter_workspace(2, 8, 8)
    workspace.inboxes = tuple(inbox[:112] for inbox in workspace.inboxes)
    with pytest.raises(BadInput, match=r"inbox of 256 bytes for M = 16 and N = 8, .* 112\. .* M at most 6\."):
        run(workspace, integers(16, 8), integers(8, 8), PORTABLE)
