"""What a weight's gradient needs: a transposed copy of some columns, and a product that is stored transposed."""

import pytest
import torch

from agg.config.problem import fill_options
from agg.config.shape import Shape
from agg.kernels.portable.transpose import transpose_into
from agg.ops.ag_gemm.launch import all_gather_gemm
from agg.ops.ag_gemm.rules import AG_GEMM
from tests.one_rank import SPEC, integers, make_workspace, offer

ON_HOPPER = [pytest.mark.gpu, pytest.mark.skipif(SPEC.arch != 90, reason="needs sm_90")]


def test_some_columns_of_a_ragged_matrix_are_transposed():
    source = integers(136, 200)[:, 67:134]
    assert torch.equal(transpose_into(source, source.new_empty(67, 136)), source.T)


@pytest.mark.parametrize(
    "given",
    [
        {"backend": "portable", "num_comm_sms": 1, "block_m": 64, "block_n": 64},
        pytest.param({"backend": "sm90", "block_m": 128, "block_n": 256}, marks=ON_HOPPER),
        pytest.param({"backend": "sm90", "block_m": 64, "block_n": 32}, marks=ON_HOPPER),
    ],
)
def test_whole_and_split_tiles_of_a_product_are_stored_transposed(given):
    (m, n, k), workspace = (shape := Shape(200, 136, 264)), make_workspace(2, 100, 264)
    options = fill_options(workspace.problem(AG_GEMM, shape), given | {"split_tiles": 1, "split_parts": 2})
    a, weight = integers(m, k), integers(k, n).T
    stored = a.new_full((n + 1, m), 7)
    all_gather_gemm(offer(workspace, a), weight, stored[:n].T, workspace, options)
    workspace.fabric.synchronize()
    assert torch.equal(stored[:n].T.double(), a.double() @ weight.double().T) and (stored[n] == 7).all()
