"""The checker's arithmetic, against float64 and figures worked by hand."""

import math

import pytest
import torch

from agg.benchmark.measure import reference
from agg.benchmark.measure.reference import differs, reference_product, rel_error


@pytest.fixture(autouse=True, params=["one slab", "many slabs"])
def slabs(request, monkeypatch):
    if request.param == "many slabs":
        monkeypatch.setattr(reference, "SLAB_ELEMENTS", 1)


def random(rows, columns):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows)).bfloat16()


def test_the_reference_product_matches_float64():
    a, weight = random(300, 72), random(136, 72)
    exact = a.double() @ weight.double().T
    assert (reference_product(a, weight) - exact).abs().max() < 1e-4


def test_one_slightly_stale_block_fails_where_a_whole_matrix_norm_would_pass():
    wanted = random(2048, 2048).float()
    out = wanted.bfloat16()
    out[1152:1280, 256:384] *= 1.03
    assert (out - wanted).norm() / wanted.norm() < 4e-3
    assert float(rel_error(out, wanted)) == pytest.approx(0.03, rel=0.1)


def test_a_ragged_corner_block_is_judged_by_its_own_size():
    wanted = torch.ones(130, 136)
    out = wanted.bfloat16()
    out[129, 135] = 3
    # The corner has 2 × 8 ones, of norm 4, and is off by 2.
    assert float(rel_error(out, wanted)) == pytest.approx(0.5)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("row", [0, 299])
def test_one_element_that_is_not_finite_is_never_within_tolerance(row, poison):
    out = random(300, 136)
    wanted = out.float()
    out[row, 7] = poison
    assert not math.isfinite(rel_error(out, wanted))


def test_a_gather_must_match_to_the_last_bit():
    a = random(300, 8)
    gathered = a.clone()
    assert not differs(gathered, a)
    gathered.view(torch.int16)[299, 7] ^= 1
    assert differs(gathered, a)


def test_a_gather_with_its_shards_swapped_is_wrong():
    a = random(300, 8)
    assert differs(a.roll(150, dims=0), a)
