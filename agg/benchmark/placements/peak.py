"""A GPU's peak rate of multiplication, and the maximum SM clock from which it follows."""

import os
import re
import select
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from agg.comm import topology as probe
from agg.config.device import DeviceSpec
from agg.errors import BadInput

# Dense 16-bit FLOPs with fp32 sums. On other architectures the rate differs between models of GPU.
_FLOPS_PER_SM_CLOCK = {80: 2048, 90: 4096, 100: 8192}
_LOWEST_MHZ, _HIGHEST_MHZ = 100, 10_000


class MaxClock(NamedTuple):
    mhz: float
    source: str


def parse_max_clock(value: object, source: str) -> MaxClock:
    found = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*(?:mhz)?\s*", str(value).lower())
    if not found or not _LOWEST_MHZ <= float(found[1]) <= _HIGHEST_MHZ:
        raise BadInput(
            f"The maximum clock cannot be {value!r}. Use MHz from {_LOWEST_MHZ} to {_HIGHEST_MHZ}, "
            "as in --max-clock-mhz 1980."
        )
    return MaxClock(float(found[1]), source)


def clock_from_flag(text: str | None) -> MaxClock | None:
    return None if text is None else parse_max_clock(text, "flag")


def peak_tflops(device: DeviceSpec, clock: MaxClock) -> float | None:
    flops = _FLOPS_PER_SM_CLOCK.get(device.arch)
    return flops and device.sm_count * flops * clock.mhz / 1e6


_NVIDIA_SMI_S = 10
_ANSWER_S = 120


def find_max_clock(index: int) -> MaxClock | None:
    """Of CUDA's device `index`."""
    for source, read in (("cuda", probe.clock_mhz), ("nvml", _from_nvml), ("nvidia-smi", _from_nvidia_smi)):
        with suppress(BadInput):  # no answer, or no clock
            return parse_max_clock(read(index), source)
    return None


def _from_nvml(index: int) -> int | None:
    from agg.benchmark.placements.nvml import NvmlGpu  # slow to import, and seldom needed here

    gpu = NvmlGpu.find(probe.gpu_identity(index))
    return gpu.max_sm_clock_mhz() if gpu else None


def _from_nvidia_smi(index: int) -> str | None:
    identity = probe.gpu_identity(index)
    if identity is None:
        return None
    command = ["nvidia-smi", f"--id={identity.pci_id}", "--query-gpu=clocks.max.sm", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_NVIDIA_SMI_S)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.decode(errors="replace")


def ask_max_clock() -> MaxClock | None:
    """Once, and only of someone who is at the terminal. Refuses an answer that is no clock."""
    if not _in_foreground():
        return None
    print(
        "agg cannot read the GPU's maximum SM clock. In MHz (Enter to skip): ", end="", file=sys.stderr, flush=True
    )
    answered, _, _ = select.select([sys.stdin], [], [], _ANSWER_S)
    answer = os.read(sys.stdin.fileno(), 4096).decode(errors="replace").strip() if answered else ""
    return parse_max_clock(answer, "user") if answer else None


def _in_foreground() -> bool:
    """A background job that read from its terminal would be stopped."""
    try:
        return sys.stderr.isatty() and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (OSError, ValueError, AttributeError):  # no terminal, or no standard input at all
        return False
