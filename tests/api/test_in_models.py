"""The operators among the rest of PyTorch, on real ranks. The checks are in workers/."""

import json
import sys

import pytest

from tests.commands import ROOT, run, torchrun

FEWEST_SMS = {"TESTS_INTERPRETED_SMS": "4"}


@pytest.mark.slow
@pytest.mark.parametrize(("worker", "ranks", "checks"), [("two_ranks", 2, 17), ("four_ranks", 4, 6)])
def test_every_check_of_the_worker_passes(tmp_path, worker, ranks, checks):
    command = [*torchrun(ranks), "-m", f"tests.api.workers.{worker}", tmp_path]
    done = run(command, tmp_path, GLOO_SOCKET_IFNAME="lo", **FEWEST_SMS)
    assert (done.returncode, done.stdout.count(" passed")) == (0, checks), done.stdout + done.stderr


@pytest.mark.slow
def test_the_llama_blocks_benchmark_runs_and_says_what_it_could_not_time(tmp_path):
    sizes = ("--tokens", "4", "--hidden", "16", "--intermediate", "16", "--heads", "2", "--kv-heads", "2")
    done = run(
        [sys.executable, ROOT / "bench" / "llama_block.py", "--placement", "cpu", *sizes], tmp_path, **FEWEST_SMS
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert (list(results["timings"]), list(results["skipped"])) == (["fused", "fused-apart"], ["async-tp"])
