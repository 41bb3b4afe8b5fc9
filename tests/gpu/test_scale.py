"""What only a GPU can show of the kernel: real concurrency and real sizes."""

from dataclasses import asdict

import pytest
import torch

from agg.benchmark.measure.reference import differs, reference_product, rel_error
from agg.config.problem import fill_options
from agg.config.shape import Shape
from agg.ops.ag_gemm.launch import all_gather_gemm
from agg.ops.ag_gemm.rules import AG_GEMM
from tests.kernels.test_fp8 import FP8, product
from tests.one_rank import DEVICE, SPEC, assert_exact, make_workspace

pytestmark = pytest.mark.gpu


def defaults(workspace, n, **given):
    return fill_options(workspace.problem(AG_GEMM, Shape(workspace.max_rows, n, workspace.k)), given)


@pytest.mark.parametrize("link", ["hbm", "host", "nvlink4", "5GB/s"])
@pytest.mark.parametrize(("rank", "rows_per_rank", "n", "k"), [(0, 1024, 3696, 8200), (5, 129, 520, 4104)])
def test_tiles_follow_rows_that_are_still_arriving(rank, rows_per_rank, n, k, link):
    workspace = make_workspace(8, rows_per_rank, k, rank=rank, link=link)
    for given in ({}, {"chunk_kib": 64, "lockstep": True}, {"split_tiles": 24, "split_parts": 5, "rejoin": False}):
        assert_exact(workspace, rows_per_rank, n, **asdict(defaults(workspace, n, **given)))


@pytest.mark.parametrize(("m", "n", "k"), [(132096, 256, 16384), (132096, 16384, 256)])
def test_an_operand_may_have_over_2_to_the_31_elements(m, n, k):
    if SPEC.memory_bytes < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    workspace = make_workspace(8, m // 8, k)
    a, weight, out = (torch.randn(size, dtype=torch.bfloat16, device=DEVICE) for size in ((m, k), (n, k), (m, n)))
    workspace.fabric.emulate_peers(workspace.buffer, a)
    all_gather_gemm(a[: m // 8], weight, out, workspace, defaults(workspace, n, split_tiles=8, split_parts=2))
    assert not differs(workspace.gathered(m), a)
    assert rel_error(out, reference_product(a, weight)) < 4e-3


@pytest.mark.parametrize(("fast_accum", "most"), [(False, 2e-3), (True, 5e-3)])
def test_fp8s_error_does_not_grow_with_k(fast_accum, most):
    """Rounding to bf16 alone is 1.7e-3, and the tensor cores' own sums reach 5.8e-3 at a quarter of this K."""
    k, one = 2**17, torch.ones(1, 1, device=DEVICE)
    a, weight = (torch.randn(256, k, device=DEVICE).to(FP8) for _ in range(2))
    options = {"block_m": 128, "block_n": 256, "num_warps": 8, "fast_accum": fast_accum}
    out = product(make_workspace(2, 128, k, FP8), a, weight, one, one, **options)
    assert rel_error(out.float(), reference_product(a, weight)) < most


def test_a_call_allocates_nothing_and_keeps_no_operand_alive():
    workspace = make_workspace(8, 512, 4096)
    idle_bytes = torch.cuda.memory_allocated()
    operands = [
        torch.zeros(size, dtype=torch.bfloat16, device=DEVICE) for size in ((512, 4096), (512, 4096), (4096, 512))
    ]
    torch.cuda.reset_peak_memory_stats()
    held_bytes = torch.cuda.memory_allocated()
    all_gather_gemm(*operands, workspace, defaults(workspace, 512))
    workspace.fabric.synchronize()
    assert torch.cuda.max_memory_allocated() == held_bytes
    del operands
    assert torch.cuda.memory_allocated() <= idle_bytes
