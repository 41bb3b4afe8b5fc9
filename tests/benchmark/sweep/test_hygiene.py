"""What a local run shows to the rest of the machine."""

import os
import stat
from contextlib import suppress
from pathlib import Path

import pytest

from tests.benchmark.sweep.running import RunningSweep

pytestmark = pytest.mark.slow
LOOPBACK = ("0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000")


def listening_addresses(pids):
    sockets = set()
    for descriptor in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(OSError):
            sockets.add(os.readlink(descriptor))
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    lines = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    return [line[1].partition(":")[0] for line in lines if line[3] == "0A" and f"socket:[{line[9]}]" in sockets]


def test_two_runs_at_once_listen_on_loopback_only_and_keep_their_files_private(tmp_path):
    folders = [tmp_path / name for name in "ab"]
    for folder in folders:
        folder.mkdir()
    with (
        RunningSweep(folders[0], GLOO_SOCKET_IFNAME="no-such-interface") as first,
        RunningSweep(folders[1]) as second,
    ):
        for sweep in (first, second):
            sweep.wait_for_rows(1)
            pids = [sweep.launcher.pid, *sweep.workers]
            addresses = listening_addresses(pids)
            assert len(addresses) >= 3 and set(addresses) <= set(LOOPBACK)
            assert {stat.S_IMODE(path.stat().st_mode) for path in sweep.temporary.iterdir()} == {0o700}
            assert not any("/dev/shm" in Path(f"/proc/{pid}/maps").read_text() for pid in pids)
        for sweep in (first, second):
            sweep.launcher.terminate()
            assert (sweep.finish(), sweep.saved_statuses()) == (143, {"ok"})
            assert not list(sweep.temporary.iterdir())
