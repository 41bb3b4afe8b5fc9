"""What an all-reduce takes when nobody says, and what the inboxes hold."""

from dataclasses import replace

import pytest
import torch

from agg.config.device import NOMINAL_H100
from agg.config.links import Link
from agg.config.options import as_stored
from agg.config.problem import Problem, choose_options
from agg.config.shape import Shape
from agg.errors import BadInput
from agg.ops.gemm_ar.rules import GEMM_AR
from agg.ops.gemm_ar.shots import fits_inbox
from agg.ops.gemm_rs.rules import GEMM_RS
from tests.one_rank import OPTIONS, scatter_workspace

MIB = 2**20


def chosen(shape, world=8, operator=GEMM_AR, **given):
    problem = Problem(operator, Shape(*shape), "bf16", world, "solo", Link("nvlink4", 370e9), NOMINAL_H100)
    return choose_options(problem, given, None)[0]


def test_hopper_runs_its_own_back_end_unasked():
    assert chosen((16, 8192, 1024)).backend == "sm90"


@pytest.mark.parametrize("mechanism", ["warps", "sms"])
@pytest.mark.parametrize(
    ("shape", "world"), [((1, 8, 8), 64), ((16, 8192, 1024), 8), ((64, 4096, 512), 8), ((5001, 8192, 3584), 2)]
)
def test_sm90_takes_any_shape_with_the_algorithm_that_a_portable_peer_would(shape, world, mechanism):
    options = chosen(shape, world, backend="sm90", mechanism=mechanism)
    assert (options.backend, options.algorithm) == ("sm90", chosen(shape, world, backend="portable").algorithm)
    assert (options.num_comm_sms > 0) == (mechanism == "sms")


@pytest.mark.parametrize(("algorithm", "most_rows"), [("one-shot", 32), ("two-shot", 256)])
def test_an_inbox_holds_4_mib_of_the_last_shot(algorithm, most_rows):
    workspace, options = scatter_workspace(8, 32, 8192), replace(OPTIONS, algorithm=algorithm)
    outs = (torch.empty(rows, 8192, dtype=torch.bfloat16) for rows in (most_rows, most_rows + 1))
    assert [fits_inbox(workspace, options, out) for out in outs] == [True, False]


def test_inboxes_shrink_to_keep_a_large_workspace_within_its_budget():
    workspace = scatter_workspace(8, 1024, 4096)
    assert workspace.size_bytes <= 2 * 8192 * 4096 * 2 + 32 * MIB
    assert MIB // 2 < workspace.inboxes[0].nbytes < MIB


def test_gemm_rs_has_its_flags_in_the_data_only_where_asked_and_up_to_4_mib():
    default, asked = (chosen((256, 8192, 1024), 8, GEMM_RS, **given) for given in ({}, {"flags_in_data": True}))
    assert "flags_in_data" not in as_stored(default)
    assert asked == replace(default, flags_in_data=True) and asked.binary != default.binary
    workspace = scatter_workspace(8, 32, 8192)
    assert workspace.inboxes[0].nbytes == 4 * MIB and workspace.size_bytes <= (2 * 4 + 32) * MIB
    with pytest.raises(BadInput, match=r"flags_in_data needs .* M = 264 .* keep M at most 256"):
        chosen((264, 8192, 1024), operator=GEMM_RS, flags_in_data=True)
    with pytest.raises(BadInput, match="flags_in_data does not apply"):
        chosen((8, 8, 8), flags_in_data=True)
