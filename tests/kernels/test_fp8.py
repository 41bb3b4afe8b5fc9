"""All-gather + GEMM on e4m3 operands."""

from dataclasses import replace

import pytest
import torch

from agg.kernels.portable import compute_role
from agg.kernels.portable.fp8 import BANK_DEPTH
from agg.kernels.protocol.instructions import INTERPRETED
from agg.ops.ag_gemm.launch import all_gather_gemm
from agg.ops.operands import Scales
from tests.one_rank import DEVICE, OPTIONS, integers, make_workspace, offer

FP8 = torch.float8_e4m3fn


def powers_of_two(count):
    return 2.0 ** torch.randint(-3, 4, (count, 1), device=DEVICE)


def product(workspace, a, weight, a_scales, weight_scales, **options):
    fabric, out = (
        workspace.fabric,
        torch.full((len(a), len(weight)), torch.nan, dtype=torch.bfloat16, device=DEVICE),
    )
    shard = offer(workspace, a)
    fabric.emulate_peers(workspace.buffer, a_scales.expand(len(a), 1).contiguous(), a.nbytes)
    scales = Scales(a_scales if len(a_scales) == 1 else a_scales.chunk(fabric.world)[fabric.rank], weight_scales)
    all_gather_gemm(shard, weight, out, workspace, replace(OPTIONS, **options), scales)
    fabric.synchronize()
    return out.double()


@pytest.mark.parametrize(
    ("rank", "rows", "n", "k", "per_row", "options"),
    [
        (1, 45, 136, 48, True, {}),
        (0, 64, 8, 16, False, {"fast_accum": True}),
        (2, 3, 24, 2064, True, {"chunk_kib": 1, "split_tiles": 1, "split_parts": 3}),
        (1, 70, 8, 16, True, {"split_tiles": 4, "split_parts": 4}),
    ],
)
def test_each_row_keeps_its_own_scale(rank, rows, n, k, per_row, options):
    a, weight = integers(3 * rows, k).to(FP8), integers(n, k).to(FP8)
    a_scales, weight_scales = powers_of_two(3 * rows if per_row else 1), powers_of_two(n if per_row else 1)
    out = product(make_workspace(3, rows, k, FP8, rank=rank), a, weight, a_scales, weight_scales, **options)
    assert torch.equal(out, a.double() @ weight.double().T * a_scales * weight_scales.T)


def test_every_finite_value_is_read_exactly():
    values = torch.arange(256, device=DEVICE).to(torch.uint8).view(FP8).float().nan_to_num(0).view(16, 16)
    one, identity = torch.ones(1, 1, device=DEVICE), torch.eye(16, device=DEVICE).to(FP8)
    assert torch.equal(product(make_workspace(2, 8, 16, FP8), values.to(FP8), identity, one, one), values.double())


@pytest.mark.parametrize("options", [{}, {"chunk_kib": 4, "split_tiles": 1, "split_parts": 3}])
@pytest.mark.parametrize("k", [128, 2064, 2192])
def test_the_largest_tile_promotes_each_half_to_its_own_columns(k, options):
    """Over odd and even numbers of steps, from odd and even first ones."""
    a, weight, one = integers(6, k).to(FP8), integers(392, k).to(FP8), torch.ones(1, 1, device=DEVICE)
    tile = {"block_m": 128, "block_n": 256, "num_warps": 8}
    out = product(make_workspace(2, 3, k, FP8), a, weight, one, one, **tile, **options)
    assert torch.equal(out, a.double() @ weight.double().T)


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter's tiles can be made to stop")
def test_the_largest_tile_has_the_same_bits_wherever_it_stops_for_its_rows(monkeypatch):
    """Step 0 adds what step 7 takes away, which is large enough to swallow step 8 if the two are summed first."""
    a, weight, one = torch.zeros(2, 2048), torch.zeros(8, 2048), torch.ones(1, 1)
    a[:, :128], a[:, 896:1024], a[:, 1024] = 256, -256, 1 / 64
    weight[:, :1024], weight[:, 1024] = 256, 1
    tile = {"block_m": 128, "block_n": 256, "num_warps": 8}
    operands = make_workspace(2, 1, 2048, FP8), a.to(FP8), weight.to(FP8), one, one
    at_once = product(*operands, **tile)
    follow_rows = compute_role._follow_rows
    monkeypatch.setattr(compute_role, "_follow_rows", lambda *given: (follow_rows(*given)[0], given[5] + 1024))
    assert torch.equal(product(*operands, **tile), at_once)


def test_fast_accum_loses_nothing_when_it_banks_its_sums():
    """Each sum passes through a value that 16 bits cannot hold, twice banked, and ends at one that they can."""
    k = 2 * BANK_DEPTH.value + 512
    a, weight = torch.zeros(2, k, device=DEVICE), torch.zeros(128, k, device=DEVICE)
    a[:, :2], a[:, -1] = torch.tensor([[16.0], [-16]]), torch.tensor([-16.0, 16])
    weight[:, 0] = weight[:, -1] = 256
    weight[:, 1] = torch.arange(128) % 7 / 16
    one, options = torch.ones(1, 1, device=DEVICE), {"fast_accum": True, "block_k": 256}
    out = product(make_workspace(2, 1, k, FP8), a.to(FP8), weight.to(FP8), one, one, **options)
    assert torch.equal(out, a.double() @ weight.double().T)
