"""scripts/slurm.sh, whose command for srun is run as two torchrun agents on loopback."""

import json
import socket
import sys

import pytest

from tests.commands import FEW_SMS, ROOT, agg, run, start

pytestmark = pytest.mark.slow
SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
printf '%s\\n' "$@"
"""


def free_job_id():
    for job_id in range(4321, 9999):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", 20000 + job_id)):
                return str(job_id)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    for name, text in (("srun", SRUN), ("scontrol", "#!/bin/sh\nprintf '127.0.0.1\\n127.0.0.1\\n'\n")):
        (folder / name).write_text(text)
        (folder / name).chmod(0o700)
    job = {
        "SLURM_JOB_ID": free_job_id(),
        "SLURM_JOB_NODELIST": "",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_GPUS_ON_NODE": "2",
    }
    flags = ("--placement", "cpu", "--shapes", "36x8x24", "--iters", "1", "--impls", "fused,gather,pipelined")
    flags += ("--num-comm-sms", "5", "--num-intra-comm-sms", "3", "--out", "run.json")
    path = f"{folder}:/usr/bin:/bin"
    command = run(
        [ROOT / "scripts" / "slurm.sh", *flags], folder, PATH=path, AGG_PYTHON=sys.executable, **job
    ).stdout
    step = job | FEW_SMS | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "PET_LOCAL_ADDR": "127.0.0.1"}
    other = start(command.splitlines(), folder, [folder / "log"] * 2, SLURM_PROCID="1", **step)
    try:
        done = run(command.splitlines(), folder, SLURM_PROCID="0", **step)
        assert (done.returncode, other.wait(120)) == (0, 0), done.stderr
    finally:
        other.terminate()
    assert (done.stdout + (folder / "log").read_text()).count("world 4 as 2 nodes") == 1
    return folder


def test_each_byte_enters_each_other_node_once(folder):
    results = json.loads((folder / "run.json").read_text())
    [row] = results["rows"]
    assert [rank["node"] for rank in results["environment"]["ranks"]] == [0, 0, 1, 1]
    assert (row["status"], row["nodes"], row["crossed_bytes"]) == ("ok", 2, 36 * 24 * 2)
    assert row["launched"] == {"comm_ctas": 5, "intra_ctas": 3, "inter_ctas": 2, "compute_ctas": 3}
    assert list(row["skipped"]) == ["pipelined"]


def test_one_machine_reproduces_the_row_with_its_boundary(folder):
    assert agg("repro", "run.json", "--out", "again.json", cwd=folder, **FEW_SMS).returncode == 0
    [stored], [again] = (json.loads((folder / name).read_text())["rows"] for name in ("run.json", "again.json"))
    assert [again[key] for key in ("nodes", "launched", "options")] == [
        stored[key] for key in ("nodes", "launched", "options")
    ]


def test_outside_slurm_the_script_says_how_to_submit_it(tmp_path):
    done = run([ROOT / "scripts" / "slurm.sh"], tmp_path, SLURM_JOB_ID="")
    assert (done.returncode, "sbatch" in done.stderr) == (2, True)
