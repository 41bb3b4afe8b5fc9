"""The facts that a diagnosis starts from."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from agg.benchmark.doctor.libraries import PROBES
from agg.benchmark.placements import mps
from agg.benchmark.placements.launch import same_imports
from agg.benchmark.placements.nvml import driver_version
from agg.comm import topology as probe
from agg.comm.nvshmem import find_bitcode
from agg.config.device import DeviceSpec
from agg.errors import BadInput

_PATIENCE_S = 180


@dataclass(frozen=True)
class Machine:
    driver: str | None
    gpus: list[DeviceSpec]
    libraries: dict[str, dict[str, Any]]  # each one's version, or its error
    without_peer_access: list[tuple[int, int]]
    has_mps: bool
    has_bitcode: bool
    has_compiler: bool
    has_python_header: bool
    without_peer_atomics: list[tuple[int, int]]


def examine() -> Machine:
    gpus = [gpu for index in range(probe.count_gpus()) if (gpu := probe.describe_gpu(index))]
    has_bitcode = False
    with suppress(BadInput):
        has_bitcode = bool(find_bitcode(gpus[0].arch if gpus else 0))
    pairs = list(permutations(range(len(gpus)), 2))
    return Machine(
        driver=driver_version() or ("unknown" if gpus else None),
        gpus=gpus,
        libraries=_libraries(),
        without_peer_access=[pair for pair in pairs if not probe.can_access_peer(*pair)],
        without_peer_atomics=[pair for pair in pairs if not probe.has_peer_atomics(*pair)],
        has_mps=bool(shutil.which(mps.CONTROL_PROGRAM)),
        has_bitcode=has_bitcode,
        has_compiler=has_compiler(),
        has_python_header=has_python_header(),
    )


def has_compiler() -> bool:
    """One that Triton would take, to build its launcher."""
    return any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]))


def has_python_header() -> bool:
    """Where Triton looks for it, which is not in Debian's own scheme."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    return os.path.isfile(os.path.join(sysconfig.get_path("include", scheme), "Python.h"))


def _libraries() -> dict[str, dict[str, Any]]:
    command = [sys.executable, "-m", "agg.benchmark.doctor.libraries"]
    try:
        said = subprocess.run(
            command,
            env=os.environ | same_imports(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_S,
        ).stdout
    except subprocess.TimeoutExpired as expired:
        said = expired.stdout or b""
    reports = [json.loads(line) for line in said.splitlines() if line.startswith(b'{"library"')]
    unheard = {name: {"error": "its import, or an earlier one, crashed or hung"} for name in PROBES}
    return unheard | {report["library"]: report for report in reports}
