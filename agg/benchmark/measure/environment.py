"""The hardware and versions behind a run."""

import os
import platform
import socket
from typing import Any

import torch
import triton

import agg
from agg.benchmark.placements.nvml import NvmlGpu, driver_version
from agg.benchmark.plan.placement import Torchrun
from agg.comm.fabric import Fabric
from agg.comm.topology import GpuIdentity, gpu_identity


def identify(fabric: Fabric) -> GpuIdentity | None:
    return gpu_identity(fabric.device.index) if fabric.device.type == "cuda" else None


def describe(fabric: Fabric, record_hosts: bool = False) -> dict[str, Any]:
    """Collective."""
    facts: dict[str, Any] = {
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
            "driver": driver_version() or "unknown",
        }
    if fabric.link.measured:
        facts["measured_link"] = fabric.link.measured._asdict()
    return facts | fabric.versions() | {"ranks": _ranks(fabric, record_hosts)}


def _ranks(fabric: Fabric, record_hosts: bool) -> list[dict[str, Any]]:
    """A GPU's UUID finds it in NVML but is not recorded, since it names one physical card."""
    torchrun, identity = Torchrun.detect(os.environ), identify(fabric)
    node, gpu = torchrun.node if torchrun else 0, NvmlGpu.find(identity)
    places = fabric.bootstrap.exchange((node, identity), "name its GPU")
    own: dict[str, Any] = {"rank": fabric.bootstrap.rank, "node": node, "pci_id": identity and identity.pci_id}
    if record_hosts:
        own["host"] = socket.gethostname()
    if gpu and identity:
        own |= {"pcie": gpu.pcie(), "nvlinks": gpu.active_nvlinks(), "power_limit_w": gpu.power_limit_w()}
        own["paths"] = [
            _path(gpu, identity, GpuIdentity(*theirs)) if theirs and their_node == node else "network"
            for their_node, theirs in places
        ]
    known = {name: value for name, value in own.items() if value is not None}
    return fabric.bootstrap.exchange(known, "describe its GPU")


def _path(gpu: NvmlGpu, own: GpuIdentity, theirs: GpuIdentity) -> str:
    if theirs == own:
        return "same GPU"
    other = NvmlGpu.find(theirs)
    return (gpu.path_to(other) if other else None) or "unknown"
