"""No shape's options reach another, by the kernel's own count of its CTAs."""

import pytest

from tests.benchmark.sweep.outcome import launched, outcome
from tests.commands import FEW_SMS, agg, run, torchrun

pytestmark = pytest.mark.slow
QUICK = ["--placement", "cpu", "--impls", "fused", "--warmup", "0", "--iters", "1", "--out", "run.json"]
SMS = 66  # room for 64 that copy
DEVICE = {"TESTS_INTERPRETED_SMS": str(SMS)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("no leak")


@pytest.fixture(scope="module")
def budget_sweep(folder):
    options = ["--num-comm-sms", 64, "--sms-per-shape", "16=8,32=8,48=8", "--option", "group_m=3", "--no-rejoin"]
    done = agg("sweep", "--shapes", "16,32,48,64", *options, *QUICK, cwd=folder, **DEVICE)
    return outcome(done, folder / "run.json")


@pytest.fixture(scope="module")
def intra_sweep(tmp_path_factory):
    """Under the user's own torchrun."""
    folder = tmp_path_factory.mktemp("intra")
    options = ["--num-comm-sms", 7, "--num-intra-comm-sms", 5, "--intra-per-shape", "16=4,48=4"]
    command = [*torchrun(2), "-m", "agg", "sweep", "--shapes", "16,32,48,64", *options, *QUICK]
    return outcome(run(command, folder, AG_GEMM_INTRA_OVERRIDE_48="6", **FEW_SMS), folder / "run.json")


@pytest.fixture(scope="module")
def reproduction(budget_sweep, folder):
    variables = DEVICE | {"AG_GEMM_INTRA_OVERRIDE_64": "5"}
    done = agg("repro", "run.json", "--shape", 64, "--out", "again.json", cwd=folder, **variables)
    return outcome(done, folder / "again.json")


def test_a_shape_after_overridden_ones_launches_the_command_lines_count(budget_sweep):
    assert budget_sweep.status == 0, budget_sweep.stderr
    assert launched(budget_sweep.rows) == [8, 8, 8, 64]
    assert launched(budget_sweep.rows, "compute_ctas") == [SMS - 8] * 3 + [SMS - 64]


def test_each_row_records_where_its_count_came_from(budget_sweep):
    sources = [row["option_sources"]["num_comm_sms"] for row in budget_sweep.rows]
    assert sources == ["per-shape", "per-shape", "per-shape", "command-line"]


def test_intra_overrides_by_flag_and_by_variable_stay_with_their_shapes(intra_sweep):
    assert launched(intra_sweep.rows) == launched(intra_sweep.rows, "intra_ctas") == [4, 5, 6, 5]
    sources = [row["option_sources"]["num_intra_comm_sms"] for row in intra_sweep.rows]
    assert sources == ["per-shape", "command-line", "environment", "command-line"]


def test_the_users_own_torchrun_sets_the_world_and_gets_one_table(intra_sweep):
    assert intra_sweep.status == 0, intra_sweep.stderr
    assert [(row["world"], row["status"]) for row in intra_sweep.rows] == [(2, "ok")] * 4
    assert intra_sweep.stdout.count("64x32x64") == 1


def test_repro_runs_the_stored_options_whatever_the_environment_says(budget_sweep, reproduction):
    assert reproduction.status == 0, reproduction.stderr
    [again] = reproduction.rows
    assert again["launched"]["comm_ctas"] == 64
    assert (again["options"]["group_m"], again["options"]["rejoin"]) == (3, False)
    for field in ("id", "options", "launched"):
        assert again[field] == budget_sweep.rows[-1][field]
    assert again["method"] == budget_sweep.rows[-1]["method"] | {"warmup_end": "fixed", "iters_end": "fixed"}


def test_repro_prints_the_stored_time_beside_the_new_one(budget_sweep, reproduction):
    [line] = [line for line in reproduction.stdout.splitlines() if line.startswith("fused")]
    printed = [float(cell.replace(",", "")) for cell in line.split()[1:3]]
    medians = [row["timings"]["fused"]["median_ms"] for row in (budget_sweep.rows[-1], reproduction.rows[0])]
    assert printed == pytest.approx(medians, rel=0.01)
    assert "Hardware and versions: the same" in reproduction.stdout
