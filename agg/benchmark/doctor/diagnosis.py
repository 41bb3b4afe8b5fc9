"""From a machine's facts to the placements that work on it."""

import re
from collections import Counter
from typing import NamedTuple

from agg.benchmark.doctor.machine import Machine
from agg.benchmark.placements.mps import CONTROL_PROGRAM
from agg.config import triton_releases
from agg.config.device import OLDEST_ARCH

_REINSTALL = (
    "In agg's folder, run scripts/run.sh --install-only --gpu, or pip install '.[gpu]' ('.[gpu-cu12]' for CUDA 12)."
)
_OLDEST = {"torch": (2, 11), "triton": triton_releases.OLDEST}
_ON_ANY_GPU = ("driver", "GPUs", "torch", "torch's CUDA", "Triton", "C compiler", "Python.h")
# Best first.
_NEEDS = {
    "gpus": (*_ON_ANY_GPU, "NVSHMEM", "NCCL", "peer access"),
    "solo": _ON_ANY_GPU,
    "shared": (*_ON_ANY_GPU, "NVSHMEM", "MPS"),
    "cpu": ("torch", "Triton"),
}


class Check(NamedTuple):
    found: str
    remedy: str | None = None  # None if all is well


def run_checks(machine: Machine) -> dict[str, Check]:
    mps = f"Install the driver's compute utilities, which have {CONTROL_PROGRAM}."
    return {
        "driver": _check(
            machine.driver, "none found", "Install NVIDIA's driver, or start the container with --gpus."
        ),
        "GPUs": _gpus(machine),
        "torch": _library(machine, "torch"),
        "torch's CUDA": _cuda(machine),
        "Triton": _library(machine, "triton"),
        "C compiler": _check(
            machine.has_compiler and "found", "none found", "Install gcc, or name a compiler in CC."
        ),
        "Python.h": _check(
            machine.has_python_header and "found", "missing", "Install Python's headers (python3-dev)."
        ),
        "NVSHMEM": _library(machine, "nvshmem"),
        "NVSHMEM's bitcode": _check(machine.has_bitcode and "found", "missing; several nodes need it", _REINSTALL),
        "NCCL": _library(machine, "nccl"),
        "peer access": _peer_access(machine),
        "MPS": _check(machine.has_mps and "found", "not on the PATH", mps),
    }


def obstacles(checks: dict[str, Check]) -> dict[str, list[str]]:
    """For each placement, best first, the checks that it needs and that failed."""
    return {placement: [name for name in needs if checks[name].remedy] for placement, needs in _NEEDS.items()}


def _check(found: str | bool | None, lacking: str, remedy: str) -> Check:
    return Check(str(found)) if found else Check(lacking, remedy)


def _gpus(machine: Machine) -> Check:
    if not machine.gpus:
        return Check("none visible", "Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    kinds = Counter(f"{gpu.name} (sm_{gpu.arch}, {gpu.sm_count} SMs)" for gpu in machine.gpus)
    found = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if machine.gpus[0].arch < OLDEST_ARCH:
        return Check(
            found, f"The kernel needs sm_{OLDEST_ARCH} or newer. Choose such GPUs with CUDA_VISIBLE_DEVICES."
        )
    return Check(found)


def _library(machine: Machine, name: str) -> Check:
    facts = machine.libraries[name]
    if "error" in facts:
        return Check(f"not usable: {facts['error']}", _REINSTALL)
    oldest = _OLDEST.get(name, ())
    if tuple(map(int, re.findall("[0-9]+", facts["version"]))) < oldest:
        return Check(f"{facts['version']}, older than {'.'.join(map(str, oldest))}", _REINSTALL)
    if name == "triton" and not triton_releases.is_known(facts["version"]):
        return Check(f"{facts['version']}; agg knows {triton_releases.KNOWN}, and runs only its portable back end")
    return Check(facts["version"])


def _cuda(machine: Machine) -> Check:
    torch = machine.libraries["torch"]
    if not torch.get("cuda"):
        return Check("none", _REINSTALL)
    if machine.gpus and not torch["sees_gpu"]:
        remedy = f"Upgrade the driver to one for CUDA {torch['cuda']}, or install a torch for this driver."
        return Check(f"{torch['cuda']}, which cannot use the GPU", remedy)
    return Check(torch["cuda"])


def _peer_access(machine: Machine) -> Check:
    if len(machine.gpus) < 2:
        return Check("needs two GPUs", "With one GPU, solo and shared stand in for several.")
    remedy = "Choose GPUs of one kind that reach each other (nvidia-smi topo -p2p r) with CUDA_VISIBLE_DEVICES."
    if len({(gpu.name, gpu.sm_count) for gpu in machine.gpus}) > 1:
        return Check("the GPUs are of different kinds", remedy)
    if pairs := machine.without_peer_access:
        return Check("none from GPU {} to GPU {}".format(*pairs[0]) + f", one of {len(pairs)} such pairs", remedy)
    return Check("between all pairs" + (", but not all have atomics" if machine.without_peer_atomics else ""))
