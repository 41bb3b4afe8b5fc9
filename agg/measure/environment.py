"""The hardware and versions behind a run."""

import platform

import pynvml
import torch
import triton

import agg
from agg.fabric.base import Fabric


def describe(fabric: Fabric) -> dict[str, str | int]:
    facts: dict[str, str | int] = {
        "device": fabric.spec.name,
        "sms_per_rank": fabric.spec.sm_count,
        "agg": agg.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
    }
    if fabric.device.type == "cuda":
        facts |= {
            "arch": f"sm_{fabric.spec.arch}",
            "cuda": str(torch.version.cuda),
            "driver": _driver_version(),
        }
    return facts | fabric.versions()


def _driver_version() -> str:
    try:
        pynvml.nvmlInit()
        try:
            return str(pynvml.nvmlSystemGetDriverVersion())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return "unknown"
