"""However a run is ended, it says so in plain words, leaves no process and keeps its finished rows."""

import os
import signal
from pathlib import Path

from tests.sweep.faults import WITH_FAULTS
from tests.sweep.faults.sitecustomize import FROZEN
from tests.sweep.outcome import rows_in
from tests.sweep.running import RunningSweep, is_running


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


def test_ctrl_c_while_the_workers_start_is_silent_and_spares_the_old_file(tmp_path):
    (tmp_path / "run.json").write_text("earlier")
    with RunningSweep(tmp_path, "--force") as sweep:
        sweep.wait_for_workers()
        sweep.signal_group(signal.SIGINT)
        assert sweep.finish() == 130
    assert sweep.said() == ""
    assert sweep.out.read_text() == "earlier"


def test_sigterm_while_torch_loads_is_silent_and_leaves_no_files(tmp_path):
    with RunningSweep(tmp_path) as sweep:
        maps = f"/proc/{sweep.launcher.pid}/maps"
        sweep.wait_until(lambda: "libtorch" in Path(maps).read_text(), "torch's import")
        sweep.launcher.terminate()
        assert sweep.finish() == 143
    assert sweep.said() == ""
    assert not list(sweep.temporary.glob("agg-*"))


def test_under_nohup_a_run_outlives_its_terminal_and_ends_on_sigterm(tmp_path):
    with RunningSweep(tmp_path, prefix=["nohup"]) as sweep:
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
    assert "Rank 1 was ended by SIGKILL" in sweep.said()
    assert sweep.saved_statuses() == {"ok"}


def test_a_rank_that_freezes_in_a_call_is_named_after_the_timeout(tmp_path):
    with RunningSweep(tmp_path, "--timeout", "8", shapes=["16", f"16x{FROZEN}x16"], **WITH_FAULTS) as sweep:
        sweep.wait_for_workers()
        sweep.wait_until(lambda: not is_running(sweep.workers[0]), "rank 0 to give up")
        assert is_running(sweep.workers[1]), sweep.said()
        # torchrun would wait half a minute more before it killed the frozen rank.
        os.kill(sweep.workers[1], signal.SIGCONT)
        assert sweep.finish() == 1
    assert "Traceback" not in sweep.said()
    finished, failed = rows_in(sweep.out)
    assert (finished["status"], failed["status"]) == ("ok", "failed")
    assert "rank 1" in failed["error"] and failed["error"] in sweep.said()


def test_the_workers_end_with_a_killed_launcher(tmp_path):
    with RunningSweep(tmp_path, "--timeout", "3600") as sweep:
        sweep.wait_for_rows(1)
        sweep.launcher.kill()
        assert sweep.finish() == -signal.SIGKILL
    assert "Traceback" not in sweep.said()
    assert rows_in(sweep.out)[0]["status"] == "ok"
