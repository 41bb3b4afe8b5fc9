"""GEMM + reduce-scatter, as one rank of many."""

from dataclasses import replace

import pytest
import torch

from agg.errors import PeerTimeout
from agg.ops.gemm_rs.launch import gemm_reduce_scatter
from agg.ops.gemm_rs.rules import ONLY_GATHERING
from agg.ops.operands import Scales
from tests.one_rank import DEVICE, OPTIONS, SPEC, integers, poison, scatter_workspace, set_epoch, silence


def run(workspace, a, weight, scales=None, **options):
    """This rank's partial sums for each emulated peer come back as that peer's."""
    poison(workspace)
    out = torch.full((len(a) // workspace.fabric.world, len(weight)), torch.nan, dtype=workspace.out_dtype)
    out = out.to(DEVICE)
    gemm_reduce_scatter(a, weight, out, workspace, replace(OPTIONS, **ONLY_GATHERING | options), scales)
    return out


def assert_exact(workspace, rows, k, transposed=False, **options):
    world, n, dtype = workspace.fabric.world, workspace.k, workspace.dtype
    a, weight = integers(world * rows, k, dtype), integers(k, n, dtype).T if transposed else integers(n, k, dtype)
    out = run(workspace, a, weight, **options)
    workspace.fabric.synchronize()
    partial = a.double() @ weight.double().T
    assert torch.equal(out.double(), sum(partial.chunk(world)))
    assert torch.equal(workspace.gathered(world * rows).double(), partial)


@pytest.mark.parametrize(
    ("world", "rank", "rows", "n", "k"),
    [(1, 0, 5, 8, 8), (2, 1, 1, 8, 320), (3, 1, 129, 136, 24), (8, 5, 63, 264, 8), (20, 7, 3, 8, 8)],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_its_own_rows_sum_is_exact_and_so_is_what_it_pushes_to_its_peers(world, rank, rows, n, k, transposed):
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
    partials = torch.tensor(columns, dtype=torch.bfloat16, device=DEVICE).T.contiguous()
    assert run(workspace, partials, torch.eye(8, device=DEVICE).bfloat16()).tolist() == [[0, 258] * 4]


@pytest.mark.parametrize(
    ("per_row", "options"),
    [(True, {}), (False, {"fast_accum": True}), (True, {"block_m": 128, "block_n": 256, "num_warps": 8})],
)
def test_in_fp8_each_row_keeps_its_own_scale(per_row, options):
    workspace = scatter_workspace(3, 45, 136, torch.float8_e4m3fn, rank=1)
    a, weight = (integers(rows, 144).to(workspace.dtype) for rows in (135, 136))
    scales = Scales(
        *(2.0 ** torch.randint(-3, 4, (rows if per_row else 1, 1), device=DEVICE) for rows in (135, 136))
    )
    partial = a.double() @ weight.double().T * scales.a * scales.weight.T
    assert torch.equal(run(workspace, a, weight, scales, **options), sum(partial.chunk(3)).bfloat16())


def test_shapes_may_change_and_the_call_counter_wrap():
    workspace = scatter_workspace(2, 130, 8)
    set_epoch(workspace, 2**31 - 2)
    for rows in (3, 130, 3):
        assert_exact(workspace, rows, 8)


def test_a_peer_that_never_offers_its_sums_is_named_and_the_output_poisoned():
    workspace = silence(scatter_workspace(3, 70, 8, timeout_s=0.2), 2)
    out = run(workspace, integers(210, 8), integers(8, 8))
    with pytest.raises(PeerTimeout, match="rank 2 to offer its partial sums"):
        workspace.fabric.synchronize()
    assert out.isnan().all()


def test_sums_are_not_overwritten_while_a_peer_may_still_read_the_last_ones():
    workspace = scatter_workspace(2, 8, 8, timeout_s=0.2)
    assert_exact(workspace, 8, 8)
    silence(workspace, 1).turn.buffer ^= 1
    run(workspace, integers(16, 8), integers(8, 8))
    with pytest.raises(PeerTimeout, match="rank 1 to finish its previous call"):
        workspace.fabric.synchronize()
    assert workspace.gathered(16).isnan().all()
