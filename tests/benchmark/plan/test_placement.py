import pytest

from agg.benchmark.plan.placement import choose_placement
from agg.errors import BadInput
from tests.benchmark.plan.planning import job_for


def torchrun(size, local_size=None):
    sizes = {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(local_size or size)}
    return {"TORCHELASTIC_RUN_ID": "run", "RANK": "0"} | sizes


@pytest.mark.parametrize(
    ("asked", "placement", "world", "processes"),
    [
        ({"gpus": 0}, "cpu", 2, 2),
        ({"gpus": 1}, "solo", 8, 1),
        ({"gpus": 4}, "gpus", 4, 4),
        ({"gpus": 4, "world": 2}, "gpus", 2, 2),
        ({"gpus": 4, "placement": "Solo", "world": 64}, "solo", 64, 1),
        ({"gpus": 4, "placement": "shared"}, "shared", 2, 2),
        ({"gpus": 0, "environ": torchrun(3)}, "cpu", 3, 3),
        ({"gpus": 1, "environ": torchrun(1)}, "solo", 8, 1),
        ({"gpus": 1, "environ": torchrun(2)}, "gpus", 2, 2),
        ({"gpus": 8, "environ": torchrun(4)}, "gpus", 4, 4),
        ({"gpus": 0, "environ": {"RANK": "3", "WORLD_SIZE": "16"}}, "cpu", 2, 2),
    ],
)
def test_placement_and_world_follow_the_machine(asked, placement, world, processes):
    job = job_for(**asked)
    assert (job.placement, job.world, job.processes) == (placement, world, processes)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"world": 0}, "World size 0 .* Use 1 to 64"),
        ({"world": 65}, "World size 65 .* Use 1 to 64"),
        ({"world": 49, "placement": "shared"}, "Use 1 to 48"),
        ({"world": 8, "environ": torchrun(2)}, "--world 2, or --nproc-per-node 8"),
        ({"placement": "solo", "environ": torchrun(2)}, "--nproc-per-node 1"),
    ],
)
def test_a_world_that_does_not_fit_the_launch_is_refused(asked, message):
    with pytest.raises(BadInput, match=message):
        job_for(**asked)


def test_a_named_placement_does_not_touch_the_driver():
    assert choose_placement("shared", lambda: pytest.fail("counted the GPUs"), None) == "shared"


@pytest.mark.parametrize(("placement", "guests"), [("shared", ["pipelined", "async-tp"]), ("solo", ["async-tp"])])
def test_where_pipelined_can_stall_that_costs_only_its_own_time(placement, guests):
    assert job_for(placement=placement, shapes=["1024"], op="gemm-rs").guests == guests
