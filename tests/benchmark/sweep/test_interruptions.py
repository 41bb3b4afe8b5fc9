"""However a run is ended, it says so in plain words, leaves no process and keeps its finished rows."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.benchmark.sweep.faults import WITH_FAULTS
from tests.benchmark.sweep.faults.sitecustomize import ASLEEP, FROZEN
from tests.benchmark.sweep.outcome import rows_in
from tests.benchmark.sweep.running import RunningSweep, is_running
from tests.commands import FEW_SMS, agg, wait_for

pytestmark = pytest.mark.slow


def test_ctrl_c_keeps_the_finished_rows(tmp_path):
    with RunningSweep(tmp_path) as sweep:
        sweep.wait_for_rows(1)
        sweep.signal_group(signal.SIGINT)
        assert sweep.launcher.wait(120) == 130
        assert not any(map(is_running, sweep.workers))
    assert "Traceback" not in sweep.said()
    assert f"The rows that finished are in {sweep.out}" in sweep.said()
    assert sweep.saved_statuses() == {"ok"}
    assert not list(sweep.temporary.glob("agg-*"))


def test_ctrl_c_frees_nothing_that_the_row_held(tmp_path):
    """PyTorch's symmetric memory would wait for the GPU, whose peers have left."""
    (plugin := tmp_path / "held.py").write_text(
        "import time\n"
        "class Held:\n"
        "    def __del__(self):\n"
        "        print('freed', flush=True)\n"
        "def prepare(case):\n"
        "    held = Held()\n"
        "    print('holding', flush=True)\n"
        "    time.sleep(3600)\n"
    )
    with RunningSweep(tmp_path, "--plugin", f"held={plugin}:prepare", "--impls", "held", shapes=["16"]) as sweep:
        sweep.wait_until(lambda: sweep.said().count("holding") == 2, "the plug-in")
        sweep.signal_group(signal.SIGINT)
        assert sweep.finish() == 130
    assert "freed" not in sweep.said()


def test_ctrl_c_while_the_workers_start_is_silent_and_spares_the_old_file(tmp_path):
    (tmp_path / "run.json").write_text("earlier")
    with RunningSweep(tmp_path, "--force", afresh=True) as sweep:
        sweep.wait_for_workers()
        sweep.signal_group(signal.SIGINT)
        assert sweep.finish() == 130
    assert sweep.said() == ""
    assert sweep.out.read_text() == "earlier"


def test_sigterm_while_torch_loads_is_silent_and_leaves_no_files(tmp_path):
    with RunningSweep(tmp_path, afresh=True) as sweep:
        maps = f"/proc/{sweep.launcher.pid}/maps"
        sweep.wait_until(lambda: "libtorch" in Path(maps).read_text(), "torch's import")
        sweep.launcher.terminate()
        assert sweep.finish() == 143
    assert sweep.said() == ""
    assert not list(sweep.temporary.glob("agg-*"))


def test_under_nohup_a_run_outlives_its_terminal_and_ends_on_sigterm(tmp_path):
    with RunningSweep(tmp_path, imports=["tests.startup.nohup"]) as sweep:
        sweep.wait_for_rows(1)
        sweep.signal_group(signal.SIGHUP)
        sweep.wait_for_rows(len(rows_in(sweep.out)) + 1)
        sweep.launcher.terminate()
        assert sweep.finish() == 143
    assert "Traceback" not in sweep.said()
    assert sweep.saved_statuses() == {"ok"} and len(rows_in(sweep.out)) >= 2


def test_a_killed_rank_is_named_long_before_the_timeout(tmp_path):
    with RunningSweep(tmp_path, "--timeout", "3600") as sweep:
        sweep.wait_for_rows(1)
        os.kill(sweep.workers[1], signal.SIGKILL)
        assert sweep.finish() == 1
    assert "Traceback" not in sweep.said()
    assert "Shape 16x8x16: Rank 1 was ended by SIGKILL" in sweep.said()
    # Rank 0 stores the row in hand as failed if it misses its peer before torchrun does.
    first, *others = rows_in(sweep.out)
    assert first["status"] == "ok" and all(row["status"] == "ok" or "rank 1" in row["error"] for row in others)


@pytest.mark.parametrize("n", [FROZEN, ASLEEP], ids=["stopped", "late"])
def test_a_rank_that_stays_away_ends_the_run_after_the_timeout_and_resuming_completes_it(tmp_path, n):
    shapes = ["16", f"16x{n}x16"]
    with RunningSweep(tmp_path, "--timeout", "8", shapes=shapes, **WITH_FAULTS) as sweep:
        sweep.wait_for_rows(1)
        since_s = time.monotonic()
        assert sweep.finish() == 1
        assert time.monotonic() - since_s < 8 + 15
    assert "Traceback" not in sweep.said()
    finished, failed = rows_in(sweep.out)
    assert (finished["status"], failed["status"]) == ("ok", "failed")
    assert "waiting for rank 1" in failed["error"] and f"Shape 16x{n}x16: {failed['error']}" in sweep.said()
    assert ("No sign of life comes from rank 1" in failed["error"]) == (n == FROZEN)
    flags = ("--placement", "cpu", "--impls", "fused", "--iters", "1", "--shapes", ",".join(shapes))
    assert agg("sweep", *flags, "--out", sweep.out, "--resume", cwd=tmp_path, **FEW_SMS).returncode == 0
    assert (rows_in(sweep.out)[0], sweep.saved_statuses()) == (finished, {"ok"})


def test_the_workers_end_with_a_killed_launcher(tmp_path):
    with RunningSweep(tmp_path, "--timeout", "3600") as sweep:
        sweep.wait_for_rows(1)
        sweep.launcher.kill()
        assert sweep.finish() == -signal.SIGKILL
    assert "Traceback" not in sweep.said()
    assert rows_in(sweep.out)[0]["status"] == "ok"
    assert not list(sweep.temporary.iterdir())


def test_so_do_workers_that_are_still_starting(tmp_path):
    with RunningSweep(tmp_path, "--timeout", "3600", afresh=True) as sweep:
        sweep.wait_for_workers()
        sweep.launcher.kill()
        assert sweep.finish() == -signal.SIGKILL
    assert sweep.said() == ""


def test_the_workers_give_up_a_torchrun_that_has_frozen(tmp_path):
    with RunningSweep(tmp_path, "--timeout", "4") as sweep:
        sweep.wait_for_rows(1)
        os.kill(sweep.launcher.pid, signal.SIGSTOP)
        wait_for(lambda: not any(map(is_running, sweep.workers)), "the workers to end", timeout=4 + 15)
    assert "Shape 16x8x16: Rank 1 gets no answer from torchrun on the node of rank 0." in sweep.said()
