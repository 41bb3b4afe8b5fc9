"""Warming up and batch invariance, on one rank. workers/serving.py has two."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import agg
from agg.config.device import NOMINAL_DEVICES
from agg.config.links import Link
from agg.config.options import as_stored
from agg.config.problem import Problem, Winner, choose_options
from agg.config.shape import Shape
from agg.kernels.launch import KernelCall
from agg.kernels.template import Template
from agg.ops.registry import OPERATORS
from agg.ops.warm_launches import rounded_up
from tests.api.workers.serving import nothing_new
from tests.one_rank import DEVICE, integers

INVARIANT = agg.KernelOptions(batch_invariant=True)


def problem(op, m, dtype="bf16", arch=90, world=8):
    return Problem(OPERATORS[op], Shape(m, 768, 4096), dtype, world, "gpus", Link("p2p"), NOMINAL_DEVICES[arch])


def test_a_warm_up_by_example_prepares_its_calls_for_other_token_counts(workspace):
    weight, gain = integers(24, 16), integers(1, 24)[0]

    def block_end(a, residual):
        return agg.matmul_all_reduce(a, weight, workspace, residual=residual, norm_weight=gain, eps=0.25)

    workspace.warm_up(lambda: block_end(integers(1, 16)[None], integers(1, 24)[None]))
    a, residual = integers(6, 16).view(2, 3, 16), integers(6, 24).view(2, 3, 24)
    with nothing_new():
        normed, hidden = block_end(a, residual)
    assert torch.equal(hidden.double(), a.double() @ weight.double().T + residual)
    right = torch.nn.functional.rms_norm(hidden.double(), [24], gain.double(), 0.25)
    torch.testing.assert_close(normed.double(), right, rtol=2**-7, atol=0)
    for wrong in (residual.view(3, 2, 24), residual[..., :8]):
        with pytest.raises(ValueError, match="residual has shape"):
            block_end(a, wrong)


@pytest.mark.parametrize("by_example", [False, True])
def test_the_first_call_after_a_warm_up_repeats_no_check(workspace, by_example):
    a, weight = integers(3, 16), integers(8, 16)
    workspace.warm_up((lambda: agg.all_gather_matmul(a[:1], weight, workspace)) if by_example else [weight])
    with patch("agg.api.functions.make_caller", side_effect=AssertionError):
        assert torch.equal(agg.all_gather_matmul(a, weight, workspace), a @ weight.T)


def test_a_warm_fp8_call_takes_its_scales_in_any_shape(alone):
    a, weight = integers(3, 16), integers(8, 16)
    by_row, two = torch.tensor([[1.0], [2.0], [4.0]], device=DEVICE), torch.tensor(2.0, device=DEVICE)
    with agg.Workspace(max_rows=3, k=16, dtype=torch.float8_e4m3fn, device=DEVICE, max_sms=2) as workspace:
        operands = a.to(workspace.dtype), weight.to(workspace.dtype)
        workspace.warm_up(operands[1:])
        for scale_a, scale_weight in ((by_row, two), (two, two.expand(1, 8))):
            with nothing_new():
                out = agg.all_gather_matmul(*operands, workspace, scale_a=scale_a, scale_weight=scale_weight)
            assert torch.equal(out.double(), a.double() @ weight.double().T * scale_a * 2)


def test_a_call_that_was_not_warmed_up_still_runs_or_is_refused(workspace):
    workspace.warm_up([integers(8, 16)])
    a, weight = integers(4, 24), integers(8, 24)
    assert torch.equal(agg.all_gather_matmul(a, weight, workspace), a @ weight.T)
    with pytest.raises(ValueError, match="17 rows, and the workspace holds 16"):
        agg.all_gather_matmul(integers(17, 24), weight, workspace)


@pytest.mark.parametrize(
    ("weights", "options", "said"),
    [
        ([], None, "no weights"),
        (3, None, "weight is a int"),
        ([integers(8, 32)], None, r"shape \(8, 32\).*k = 16 or n = 24"),
        ([integers(8, 16, torch.float16)], None, "torch.float16"),
        ([integers(12, 16)], None, "12 columns"),
        ([integers(8, 16)], {}, "options is a dict"),
        (lambda: None, None, "made no fused call"),
        (lambda: None, INVARIANT, "options are for a list"),
    ],
)
def test_a_bad_warm_up_is_refused_by_name(workspace, weights, options, said):
    with pytest.raises(ValueError, match=said):
        workspace.warm_up(weights, options=options)


@pytest.mark.parametrize(
    ("op", "m", "world", "rounded"),
    [
        ("gemm-ar", 3, 8, 4),
        ("gemm-ar", 64, 8, 64),
        ("gemm-ar", 65, 8, 128),
        ("ag-gemm", 9, 3, 18),
        ("gemm-rs", 990, 3, 999),
    ],
)
def test_a_token_count_takes_the_options_of_the_next_that_fills_its_tiles(op, m, world, rounded):
    assert rounded_up(problem(op, m, world=world), max_rows=1000).shape.m == rounded


def test_a_template_refuses_an_address_inside_an_operand_which_it_could_not_follow():
    operand, kernel = integers(4, 16), SimpleNamespace()
    call = KernelCall(kernel, 1, operand[1:], ())
    with pytest.raises(AssertionError, match="stale"):
        Template(call, [operand]).load(call, [operand])


@pytest.mark.parametrize("arch", [86, 90])
@pytest.mark.parametrize(
    ("op", "dtype"), [("ag-gemm", "bf16"), ("gemm-rs", "bf16"), ("gemm-ar", "bf16"), ("ag-gemm", "fp8")]
)
def test_batch_invariant_options_sum_alike_for_every_batch_whatever_was_tuned(op, dtype, arch):
    arch, orders = max(arch, 89) if dtype == "fp8" else arch, set()
    for m in (8, 64, 1000, 8192):
        one = problem(op, m, dtype, arch)
        tuned = as_stored(choose_options(one, {}, None)[0])
        assert "batch_invariant" not in tuned
        options, _ = choose_options(one, {"batch_invariant": True}, Winner(tuned, list(tuned)))
        assert options.split_tiles == 0
        orders.add(replace(options, mechanism="").binary)
    assert len(orders) == 1


def test_a_batch_invariant_call_never_reaches_cublas(workspace):
    a, weights = integers(2, 16), [integers(8, 16), integers(16, 16)]
    with patch.object(torch.Tensor, "__matmul__", side_effect=AssertionError):
        outs = agg.all_gather_matmul(a, weights, workspace, options=INVARIANT)
    assert all(torch.equal(out, a @ weight.T) for out, weight in zip(outs, weights, strict=True))
    with pytest.raises(
        ValueError, match=r"Only a fused call is batch-invariant, and the operands are torch\.float32"
    ):
        agg.all_gather_matmul(a.float(), weights[0].float(), workspace, options=INVARIANT)
    with pytest.raises(ValueError, match=r"split_tiles = 2 .* batch_invariant forbids"):
        agg.KernelOptions(batch_invariant=True, split_tiles=2)
    with pytest.raises(ValueError, match="Only the portable all-reduce"):
        choose_options(problem("gemm-ar", 8), {"batch_invariant": True, "backend": "sm90"}, None)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [agg.all_gather_matmul, agg.matmul_reduce_scatter, agg.matmul_all_reduce])
def test_a_batch_invariant_row_has_the_same_bits_in_any_batch(alone, function):
    a, weight = (torch.randn(rows, 4096, dtype=torch.bfloat16, device=DEVICE) for rows in (2500, 4096))
    with agg.Workspace(max_rows=2500, k=4096) as workspace:
        whole = function(a, weight, workspace, options=INVARIANT)
        for rows in (1, 7, 200, 1100):
            assert torch.equal(function(a[-rows:], weight, workspace, options=INVARIANT), whole[-rows:])


@pytest.mark.gpu
@pytest.mark.parametrize("function", [agg.all_gather_matmul, agg.matmul_reduce_scatter, agg.matmul_all_reduce])
def test_after_a_warm_up_every_token_count_is_right_and_prepares_nothing(alone, function):
    a, weight = integers(600, 1024), integers(1024, 1024)
    right = a @ weight.T
    with agg.Workspace(max_rows=600, k=1024) as workspace:
        workspace.warm_up(lambda: function(a, weight, workspace))
        for rows in range(1, 601):
            with nothing_new():
                out = function(a[:rows], weight, workspace)
            assert torch.equal(out, right[:rows])
