"""The fused kernel's output and gathered A, against float64."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.one_rank import DEVICE, SPEC, assert_exact, make_workspace, run_fused


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-3), (torch.float16, 1e-3)])
def test_random_operands_are_within_the_tolerance(dtype, tolerance):
    a, weight = (torch.randn(rows, 512, device=DEVICE).to(dtype) for rows in (128, 136))
    out = run_fused(make_workspace(2, 64, 512, dtype), a, weight)
    wanted = a.double() @ weight.double().T
    assert (out - wanted).norm() / wanted.norm() < tolerance


@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.parametrize("rows_per_rank", [1, 127, 129])
def test_a_tile_may_span_the_shards_of_several_ranks(rows_per_rank, rank):
    assert_exact(make_workspace(3, rows_per_rank, 64, rank=rank), rows_per_rank, 40)


@pytest.mark.parametrize("k", [8, 320, 448, 2056])
def test_k_need_not_fill_the_pipeline_or_a_segment(k):
    assert_exact(make_workspace(2, 40, k), 40, 24, chunk_kib=32)


def test_n_need_not_fill_its_last_tile():
    assert_exact(make_workspace(2, 8, 32), 8, 3696)


@pytest.mark.parametrize(("world", "rank"), [(1, 0), (7, 6), (64, 0), (64, 63)])
def test_world_sizes_from_1_to_64(world, rank):
    assert_exact(make_workspace(world, 3, 16, rank=rank), 3, 8)


@pytest.mark.parametrize(("split_tiles", "split_parts"), [(1, 2), (3, 5), (7, 16), (2, 1)])
def test_split_tiles_sum_to_the_whole_even_with_more_parts_than_steps_or_tiles(split_tiles, split_parts):
    assert_exact(make_workspace(2, 35, 648), 35, 136, split_tiles=split_tiles, split_parts=split_parts)


def test_split_tiles_repeat_bit_for_bit():
    workspace = make_workspace(2, 32, 1024)
    a, weight = (torch.randn(rows, 1024, device=DEVICE).bfloat16() for rows in (64, 128))
    first, second = (run_fused(workspace, a, weight, split_tiles=1, split_parts=8) for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("rejoin", [True, False])
@pytest.mark.parametrize("comm_ctas", [1, SPEC.sm_count - 1])
def test_the_kernel_counts_the_ctas_that_it_was_asked_for(comm_ctas, rejoin):
    workspace = make_workspace(2, 16, 16)
    assert_exact(workspace, 16, 8, num_comm_sms=comm_ctas, rejoin=rejoin, stage_helpers=3)
    launched = workspace.launched()
    assert (launched.comm_ctas, launched.compute_ctas) == (comm_ctas, SPEC.sm_count - comm_ctas)


@settings(max_examples=12, phases=[Phase.generate])
@given(
    ranks=st.integers(1, 4).flatmap(lambda world: st.tuples(st.just(world), st.integers(0, world - 1))),
    rows_per_rank=st.integers(1, 70),
    n=st.integers(1, 20),
    k=st.integers(1, 280),
    link=st.sampled_from(["hbm", "nvlink4"]),
    options=st.fixed_dictionaries(
        {
            "num_comm_sms": st.integers(1, 4),
            "chunk_kib": st.sampled_from([16, 64, 1024]),
            "group_m": st.integers(1, 3),
            "rejoin": st.booleans(),
            "taper_parts": st.booleans(),
            "lockstep": st.booleans(),
            "stage_helpers": st.sampled_from([0, 1, 200]),
            "split_tiles": st.integers(0, 2),
            "split_parts": st.integers(1, 3),
        }
    ),
)
def test_any_shape_is_exact_under_any_options(ranks, rows_per_rank, n, k, link, options):
    world, rank = ranks
    assert_exact(make_workspace(world, rows_per_rank, 8 * k, rank=rank, link=link), rows_per_rank, 8 * n, **options)
