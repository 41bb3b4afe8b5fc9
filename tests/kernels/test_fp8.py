"""All-gather + GEMM on e4m3 operands."""

from dataclasses import replace

import pytest
import torch

from agg.ops.all_gather_gemm import Scales, all_gather_gemm
from tests.one_rank import DEVICE, OPTIONS, integers, make_workspace, offer

FP8 = torch.float8_e4m3fn


def powers_of_two(count):
    return 2.0 ** torch.randint(-3, 4, (count, 1), device=DEVICE)


def product(workspace, a, weight, a_scales, weight_scales, **options):
    fabric, out = (
        workspace.fabric,
        torch.full((len(a), len(weight)), torch.nan, dtype=torch.bfloat16, device=DEVICE),
    )
    workspace.buffer.local.fill_(255)
    shard = offer(workspace, a)
    fabric.play_peers(workspace.buffer, a_scales.expand(len(a), 1).contiguous(), a.nbytes)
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
