"""Where nodes come from, and how the SMs and the links' times divide between the two levels."""

import pytest

from agg.errors import BadInput
from tests.benchmark.plan.planning import job_for, plan
from tests.benchmark.plan.test_placement import torchrun
from tests.benchmark.records.samples import make_row
from tests.cli.invoke import invoke

TWO = {"world": 16, "nodes": 2, "shapes": ["8192"]}


def test_torchruns_layout_gives_the_nodes():
    job = job_for(gpus=8, environ=torchrun(16, local_size=8))
    assert (job.placement, job.world, job.link.nodes, job.link.is_rate_limited) == ("gpus", 16, 2, False)


@pytest.mark.parametrize(
    ("options", "total", "intra"),
    [
        ({"num_comm_sms": 20, "num_intra_comm_sms": 7}, 20, 7),
        ({"num_comm_sms": 64}, 64, None),
        ({"num_intra_comm_sms": 9}, None, 9),
        ({"num_intra_comm_sms": 0}, None, None),
    ],
)
def test_given_counts_hold_exactly_and_the_rest_is_divided_between_both_roles(options, total, intra):
    [row] = plan(**TWO, options=options)
    roles = row.options.roles(2)
    assert min(roles) > 0
    assert total in (None, roles.comm_ctas) and intra in (None, roles.intra_ctas)
    assert row.option_sources["num_intra_comm_sms"] == ("command-line" if intra else "auto")


def test_with_one_rank_per_node_every_communication_sm_serves_the_others():
    assert plan(world=2, nodes=2, shapes=["8192"], options={"num_comm_sms": 6})[0].options.roles(2) == (0, 6)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (
            TWO | {"options": {"num_comm_sms": 8, "num_intra_comm_sms": 8}},
            "leaves no SM for the other nodes. Use 0 to 7",
        ),
        (TWO | {"options": {"num_intra_comm_sms": 131}}, "Use 0 to 130"),
        ({"nodes": 3}, "does not divide the 8 ranks. Use one of 1, 2, 4, 8"),
        ({"nodes": 0}, "--nodes 0"),
        ({"nodes": 2, "gpus": 8}, "nodes come from torchrun"),
        ({"nodes": 4, "placement": "cpu", "environ": torchrun(4, local_size=2)}, "differs from the 2"),
        ({"environ": torchrun(6, local_size=2) | {"GROUP_WORLD_SIZE": "2"}}, "same --nproc-per-node"),
        ({"inter_link": "50GB/s"}, "Add --placement solo and --nodes"),
        (TWO | {"inter_link": "infiniband"}, "as in 50GB/s"),
        (TWO | {"inter_link": "400Gb/s"}, "write 50GB/s"),
        (TWO | {"inter_link": "1MB/s", "timeout": 1}, "and the network"),
        ({"op": "gather", "nodes": 2, "variant": ["repeated_rows"]}, "within one node only"),
    ],
)
def test_a_layout_that_cannot_run_is_refused(asked, message):
    with pytest.raises(BadInput, match=message):
        plan(**asked)


@pytest.mark.parametrize(("inter_gb_per_s", "link_ms"), [(50, 14 * 8.388608 / 370), (10, 8.388608 / 10)])
def test_the_links_time_is_that_of_the_slower_level(inter_gb_per_s, link_ms):
    """Shards of 8 MiB: 14 come from neighbours, and one over the network."""
    fields = {"m": 8192, "k": 8192, "world": 16, "nodes": 2, "inter_bytes_per_s": inter_gb_per_s * 1e9}
    row = make_row().model_copy(update=fields | {"link": "nvlink4", "link_bytes_per_s": 370e9})
    assert row.link_ms == pytest.approx(link_ms)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "16", "SLURM_STEP_NUM_TASKS": "16"},
        {"SLURM_PROCID": "3", "SLURM_NTASKS": "16"},
        {"OMPI_COMM_WORLD_SIZE": "16"},
    ],
)
def test_many_tasks_without_torchrun_are_refused_with_the_recipe(variables):
    outcome = invoke("sweep", "--shapes", "128", **variables)
    assert outcome.status == 2
    assert "16 tasks without torchrun" in outcome.err and "torchrun --nnodes" in outcome.err


@pytest.mark.parametrize(
    "environ",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "16"},
        {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "16", "SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"} | torchrun(2),
    ],
    ids=["a batch script", "one task", "torchrun inside srun"],
)
def test_slurm_is_otherwise_no_obstacle(environ):
    assert job_for(gpus=2, environ=environ).world == 2
