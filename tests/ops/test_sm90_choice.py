"""The real rules of sm90, through planning."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agg.config.device import NOMINAL_H100
from tests.benchmark.plan.planning import plan

FITTING = [
    {}, {"mechanism": "sms"}, {"num_comm_sms": 1}, {"num_intra_comm_sms": 1}, {"block_m": 64}, {"block_n": 32},
    {"block_k": 256}, {"num_warps": 4}, {"num_warps": 8}, {"num_stages": 2}, {"num_stages": 5}, {"rejoin": False},
]  # fmt: skip


@pytest.mark.parametrize("case", [{}, {"dtype": "fp8"}, {"op": "gemm-rs"}])
@given(
    extents=st.tuples(st.integers(1, 20_000), st.integers(1, 2000), st.integers(1, 4000)),
    world=st.integers(1, 64),
    link=st.sampled_from(["hbm", "host", "nvlink4", "1GB/s", "9TB/s"]),
    sm_count=st.sampled_from([2, 16, 114, 132]),
    options=st.sampled_from(FITTING),
)
def test_options_that_fit_sm90_stay_on_it_at_any_shape(case, extents, world, link, sm_count, options):
    if case.get("op") and "num_intra_comm_sms" in options:
        options = {}
    (rows, n, k), device = extents, replace(NOMINAL_H100, sm_count=sm_count)
    request = {"shapes": [f"{rows * world}x{16 * n}x{16 * k}"], "world": world, "link": link, "timeout": 80_000}
    [row] = plan(device, None, options=options, **request, **case)
    assert (options | {"backend": "sm90"}).items() <= vars(row.options).items()
    assert (row.options.roles().comm_ctas > 0) == (row.options.mechanism == "sms")
