"""The private MPS daemon's life, against a mock of NVIDIA's control program."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from agg.benchmark.placements import mps
from agg.errors import BadInput
from tests.commands import ROOT, run, user_environment, wait_for

MOCK = """#!/bin/sh
read -r command
echo "$1$command|$CUDA_MPS_PIPE_DIRECTORY|$CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" >> "$MOCK_LOG"
case $1$command in
-d) if [ -n "$MOCK_REFUSAL" ]; then echo "$MOCK_REFUSAL" >&2; exit 1; fi ;;
get_server_list) echo "$MOCK_SERVERS" ;;
esac
"""
IMPORTS = "import sys; from pathlib import Path; from agg.benchmark.placements import mps"
JOIN = IMPORTS + "; mps.join(Path(sys.argv[1]), {world})"


@pytest.fixture
def program(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-cuda-mps-control"
    program.write_text(MOCK)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("MOCK_LOG", str(tmp_path / "log"))
    return program


@pytest.fixture
def calls(program, tmp_path):
    """Each call so far, as its command, its folder and its SM percentage."""
    return lambda: [line.split("|") for line in (tmp_path / "log").read_text().splitlines()]


@contextmanager
def holding(script, *arguments):
    """A process that has run `script`, and is killed at the end."""
    command = [sys.executable, "-c", f"{script}; print(flush=True); input()", *arguments]
    with subprocess.Popen(
        command, env=user_environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


def test_the_daemon_starts_and_quits_in_a_private_folder_whatever_the_users_settings(calls, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path / "another daemon"))
    monkeypatch.setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "10")
    daemon = mps.Daemon()
    assert daemon.folder.stat().st_mode & 0o077 == 0
    daemon.quit()
    assert calls() == [["-d", str(daemon.folder), ""], ["quit", str(daemon.folder), ""]]
    assert not daemon.folder.exists()


def test_the_daemon_outlives_a_killed_starter_until_its_last_client_is_killed(calls):
    with ExitStack() as client:
        with holding(f"{IMPORTS}; mps.Daemon()"):
            folder = calls()[0][1]
            client.enter_context(holding(JOIN.format(world=2), folder))
        time.sleep(0.5)
        assert [command for command, *_ in calls()] == ["-d"]
    wait_for(lambda: not Path(folder).exists(), "the folder to go")
    assert [command for command, *_ in calls()] == ["-d", "quit"]


def test_the_daemon_quits_although_the_current_folder_holds_another_agg(calls, monkeypatch, tmp_path):
    (tmp_path / "agg.py").touch()
    monkeypatch.chdir(tmp_path)
    mps.Daemon().quit()
    assert calls()[-1][0] == "quit"


@pytest.mark.slow
def test_the_launcher_gives_its_workers_the_daemon_and_quits_it_when_they_fail(calls, tmp_path):
    (tmp_path / "failing_worker.py").write_text(
        "import os; print(os.environ['AGG_MPS_FOLDER']); raise SystemExit(2)"
    )
    script = """
from pathlib import Path
from types import SimpleNamespace
from agg.benchmark.placements.launch import run_workers
raise SystemExit(run_workers(SimpleNamespace(placement="shared", processes=1), "failing_worker", [], Path.cwd()))
"""
    done = run([sys.executable, "-c", script], tmp_path)
    folder = done.stdout.strip()
    assert done.returncode == 2, done.stderr
    assert calls() == [["-d", folder, ""], ["quit", folder, ""]]


@pytest.mark.parametrize(("world", "percentage"), [(2, "50"), (6, "16.66"), (8, "12.5")])
def test_the_clients_shares_add_up_to_at_most_the_whole_gpu(tmp_path, world, percentage):
    script = (
        JOIN.format(world=world)
        + "; import json, os; print(json.dumps({k: v for k, v in os.environ.items() if 'CUDA' in k}))"
    )
    environ = json.loads(run([sys.executable, "-c", script, tmp_path], ROOT, CUDA_VISIBLE_DEVICES="3").stdout)
    assert environ["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == percentage
    assert environ["CUDA_MPS_PIPE_DIRECTORY"] == str(tmp_path)
    assert "CUDA_VISIBLE_DEVICES" not in environ


@pytest.mark.parametrize(("servers", "expected"), [("", False), ("4242", True)])
def test_a_daemon_has_clients_once_it_lists_a_server(program, monkeypatch, tmp_path, servers, expected):
    monkeypatch.setenv("MOCK_SERVERS", servers)
    assert mps.has_clients(tmp_path) is expected


def test_a_daemon_that_will_not_start_is_refused_with_its_reason(calls, monkeypatch):
    monkeypatch.setenv("MOCK_REFUSAL", "no capable device")
    with pytest.raises(BadInput, match=r"did not start: no capable device.*--placement solo"):
        mps.Daemon()
    assert not Path(calls()[0][1]).exists()


def test_a_control_program_that_cannot_run_is_refused(program, monkeypatch, tmp_path):
    program.write_text("#!/no/such/shell\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BadInput, match="did not start"):
        mps.Daemon()


def test_a_missing_control_program_names_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BadInput, match=r"nvidia-cuda-mps-control, which is not on the PATH.*--placement solo"):
        mps.Daemon()
