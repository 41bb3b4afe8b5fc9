"""Completing a real file, and refusing to mix another sweep into it."""

import json
import shutil
import socket

import pytest

from tests.benchmark.sweep.outcome import outcome
from tests.cli.invoke import invoke
from tests.commands import FEW_SMS, agg

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_sms")]
SWEEP = ["sweep", "--placement", "cpu", "--world", "1", "--impls", "fused", "--iters", "1", "--resume"]
SHAPES = ["--shapes", "8,16,24"]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """--resume starts a file that is not there yet, so that one command serves every start of a job."""
    folder = tmp_path_factory.mktemp("resume")
    flags = ["--shapes", "16,24", "--max-clock-mhz", "1980", "--record-hosts", "--out", folder / "run.json"]
    done = agg(*SWEEP, *flags, cwd=folder, NCCL_ALGO="Ring", **FEW_SMS)
    assert done.returncode == 0, done.stderr
    return folder / "run.json"


@pytest.fixture
def path(first_run, tmp_path):
    return shutil.copy(first_run, tmp_path / "run.json")


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    return document


def test_a_run_records_its_command_variables_clock_and_hosts(first_run):
    environment = json.loads(first_run.read_text())["environment"]
    assert environment["command"].startswith("agg sweep --placement cpu")
    assert environment["command"].endswith("--out run.json")
    assert (environment["max_clock_mhz"], environment["max_clock_source"]) == (1980, "flag")
    assert environment["variables"]["NCCL_ALGO"] == "Ring"
    assert environment["ranks"] == [{"rank": 0, "node": 0, "host": socket.gethostname()}]


def test_only_missing_and_failed_rows_run_and_the_rest_stay_as_they_were(path):
    before = edit(path, lambda document: document["rows"][1].update(status="failed", error="It was wrong."))
    done = outcome(agg(*SWEEP, *SHAPES, "--timeout", "99", "--out", path, cwd=path.parent), path)
    assert done.status == 0, done.stderr
    assert [(row["m"], row["status"]) for row in done.rows] == [(8, "ok"), (16, "ok"), (24, "ok")]
    assert done.rows[1] == before["rows"][0]
    [resumed] = json.loads(path.read_text())["environment"]["resumed"]
    assert "--shapes 8,16,24" in resumed["command"] and "NCCL_ALGO" not in resumed["variables"]
    warning, *progress = done.stderr.splitlines()
    assert "NCCL_ALGO: was Ring" in warning
    assert progress[:3] == [
        "Resuming: 1 of 3 rows are done.",
        "[1/2] ag-gemm-8x8x8-bf16 ok",
        "[2/2] ag-gemm-24x24x24-bf16 ok",
    ]


def test_a_file_from_before_an_option_existed_is_resumed(path):
    edit(path, lambda document: [row["options"].pop("fast_accum") for row in document["rows"]])
    done = agg(*SWEEP, "--shapes", "16,24", "--out", path, cwd=path.parent)
    assert done.returncode == 0, done.stderr


def test_a_file_from_other_software_is_refused_and_kept(path):
    before = edit(path, lambda document: document["environment"].update(triton="0.1"))
    done = agg(*SWEEP, *SHAPES, "--out", path, cwd=path.parent)
    assert (done.returncode, json.loads(path.read_text())) == (2, before)
    assert "made with triton 0.1" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-comm-sms 7", "made with num_comm_sms"),
        ("--dtype fp16", "made with dtype bf16, and this run has fp16"),
        ("--world 1 --iters 2", "made with iters 1 in row ag-gemm-16x16x16-bf16, and this run has 2"),
        ("--warmup 2", "made with warmup unset"),
        ("--impls gemm", "made with impls fused in row"),
        ("--trace", "made with trace False"),
        ("--force", "leave --force out"),
    ],
)
def test_a_file_made_with_other_options_is_refused_and_kept(path, flags, message):
    before = path.read_bytes()
    status, _, err = invoke(*SWEEP, *SHAPES, "--out", path, *flags.split())
    assert (status, path.read_bytes()) == (2, before)
    assert message in err


def test_a_row_that_the_sweep_lacks_is_not_dropped(path):
    status, _, err = invoke(*SWEEP, "--shapes", "16", "--out", path)
    assert (status, "has the row ag-gemm-24x24x24-bf16" in err) == (2, True)
