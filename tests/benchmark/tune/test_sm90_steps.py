"""The default search on sm90, against times that are a known function of the options."""

import pytest

from agg.config.device import NOMINAL_H100
from tests.benchmark.plan.planning import job_for
from tests.benchmark.tune.test_search import Model, search
from tests.config.plain_rule import plain_rule  # noqa: F401


def problem_of(**request):
    job = job_for(shapes=["1280x1792x8192"], **request)
    return job.problem(job.rows[0].shape, NOMINAL_H100)


@pytest.mark.parametrize("request_", [{}, {"dtype": "fp8"}, {"op": "gemm-rs"}])
def test_every_variant_fits_sm90_and_the_best_mechanism_count_and_tile_are_found(request_):
    def cost_ms(options):
        return 1 + (options.mechanism != "sms") + abs(options.num_comm_sms - 16) / 100 + (options.block_n != 64)

    found, variants = search(Model(cost_ms), problem=problem_of(**request_))
    assert {(variant.options["backend"], variant.status) for variant in variants} == {("sm90", "ok")}
    assert [found.winner[name] for name in ("mechanism", "num_comm_sms", "block_n")] == ["sms", 16, 64]


def test_the_tiles_of_the_last_wave_are_split():
    """10 × 14 tiles on 132 SMs leave 8."""
    _, variants = search(Model(lambda options: 1), problem=problem_of())
    splits = [(one.options["split_tiles"], one.options["split_parts"]) for one in variants if one.step == 1]
    assert splits == [(8, parts) for parts in range(2, 9)]


def test_a_users_counts_go_to_the_split_and_what_sm90_refuses_is_rejected():
    space = {"mechanism": ["sms", "warps"], "num_comm_sms": [4, 6], "lockstep": [False, True]}
    _, variants = search(Model(lambda options: 1), space, problem=problem_of())
    assert [(one.options["backend"], one.options["num_comm_sms"], one.status) for one in variants] == [
        ("sm90", 0, "ok"),
        ("sm90", 0, "rejected"),
        *((backend, count, "ok") for count in (4, 6) for backend in ("sm90", "portable")),
    ]
