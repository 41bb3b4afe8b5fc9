"""Where the maximum clock comes from."""

import os
import pty
import subprocess
import sys

import pytest

from agg.benchmark.placements.peak import MaxClock, find_max_clock, parse_max_clock, peak_tflops
from agg.config.device import NOMINAL_H100, DeviceSpec
from agg.errors import BadInput
from tests.benchmark.placements.stand_ins import PCI_IDS, UUIDS, stand_in_cuda, stand_in_nvml
from tests.commands import ROOT, run, user_environment

ASK = "from agg.benchmark.placements.peak import ask_max_clock; print(ask_max_clock())"


@pytest.fixture(autouse=True)
def nvidia_smi(tmp_path, monkeypatch):
    """The only one on the path, once it has been given a script."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def write(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return write


def test_cudas_attribute_comes_first(monkeypatch):
    stand_in_cuda(monkeypatch)
    stand_in_nvml(monkeypatch, MaxClockInfo=lambda gpu, kind: 1700)
    assert find_max_clock(0) == (1980, "cuda")


def test_nvml_comes_next_and_is_asked_about_the_same_gpu(monkeypatch):
    stand_in_cuda(monkeypatch, clock_khz=0)
    stand_in_nvml(monkeypatch, MaxClockInfo=lambda gpu, kind: {UUIDS[0]: 1700, UUIDS[1]: 1410}[gpu])
    assert find_max_clock(1) == (1410, "nvml")


@pytest.mark.parametrize(
    ("script", "clock"),
    [(f'[ "$1" = --id={PCI_IDS[1]} ] && echo 1755 MHz', (1755, "nvidia-smi")), ("echo [N/A]", None), (None, None)],
)
def test_nvidia_smi_comes_last(monkeypatch, nvidia_smi, script, clock):
    stand_in_cuda(monkeypatch, clock_khz=0)
    stand_in_nvml(monkeypatch)
    if script:
        nvidia_smi(script)
    assert find_max_clock(1) == clock


@pytest.mark.parametrize(("typed", "clock"), [(b"1980 MHz\n", MaxClock(1980.0, "user")), (b"\n", None)])
def test_a_user_at_a_terminal_is_asked_once(typed, clock):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)
    script = f"import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); {ASK}"
    done = subprocess.run(
        [sys.executable, "-c", script], stdin=terminal, stderr=terminal, stdout=subprocess.PIPE,
        start_new_session=True, env=user_environment(), text=True, timeout=60,
    )  # fmt: skip
    shown = os.read(keyboard, 4096).decode()
    os.close(keyboard), os.close(terminal)
    assert (done.stdout, shown.count("maximum SM clock")) == (f"{clock}\n", 1)


def test_without_a_terminal_nobody_is_asked():
    done = run([sys.executable, "-c", ASK], ROOT)
    assert (done.stdout, done.stderr) == ("None\n", "")


@pytest.mark.parametrize("value", ["1.98", "1980000", "fast", "-1980", "nan", ""])
def test_what_is_no_clock_in_mhz_is_refused(value):
    with pytest.raises(BadInput, match=f"cannot be '{value}'.*--max-clock-mhz"):
        parse_max_clock(value, "flag")


def test_peaks_match_the_data_sheets():
    """An H100 SXM has 989 TFLOP/s at its boost clock of 1830 MHz, and an A100 312 at 1410."""
    assert round(peak_tflops(NOMINAL_H100, MaxClock(1830, "flag"))) == 989
    assert round(peak_tflops(DeviceSpec("A100", 80, 108, 0, 0), MaxClock(1410, "flag"))) == 312
    assert peak_tflops(DeviceSpec("L4", 89, 58, 0, 0), MaxClock(2040, "flag")) is None
