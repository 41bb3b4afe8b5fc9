"""Read-only questions to NVML. Each answer is None where the driver, the GPU or the container has none."""

from collections.abc import Callable
from typing import Any

import pynvml

from agg.comm.topology import GpuIdentity

# The bits of NVML's reasons for a lowered clock, less those for an idle GPU and for a display.
_THROTTLE_REASONS = {
    0x2: "clock setting",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "software thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
    0x200: "board limit",
    0x400: "reliability",
}
# NVML's topology levels, under the names that `nvidia-smi topo -m` gives them.
_PCI_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}


def _ask(question: Callable[..., Any] | None, *arguments: object) -> Any:
    try:
        return question(*arguments) if question else None
    except pynvml.NVMLError:
        return None


def driver_version() -> str | None:
    _ask(pynvml.nvmlInit)
    return _ask(pynvml.nvmlSystemGetDriverVersion)


class NvmlGpu:
    def __init__(self, handle: object) -> None:
        self._handle = handle

    @classmethod
    def find(cls, identity: GpuIdentity | None) -> "NvmlGpu | None":
        """Never by index: NVML numbers GPUs in its own order, and ignores CUDA_VISIBLE_DEVICES."""
        if identity is None:
            return None
        _ask(pynvml.nvmlInit)
        handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, identity.uuid)
        handle = handle or _ask(pynvml.nvmlDeviceGetHandleByPciBusId, identity.pci_id)
        return cls(handle) if handle else None

    def max_sm_clock_mhz(self) -> int | None:
        return _ask(pynvml.nvmlDeviceGetMaxClockInfo, self._handle, pynvml.NVML_CLOCK_SM)

    def sm_clock_mhz(self) -> int | None:
        return _ask(pynvml.nvmlDeviceGetClockInfo, self._handle, pynvml.NVML_CLOCK_SM)

    def memory_clock_mhz(self) -> int | None:
        return _ask(pynvml.nvmlDeviceGetClockInfo, self._handle, pynvml.NVML_CLOCK_MEM)

    def power_w(self) -> float | None:
        return _watts(_ask(pynvml.nvmlDeviceGetPowerUsage, self._handle))

    def power_limit_w(self) -> float | None:
        return _watts(_ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, self._handle))

    def energy_mj(self) -> int | None:
        """A counter that moves every 20 to 100 ms."""
        return _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)

    def throttle_reasons(self) -> list[str] | None:
        bits = _ask(getattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", None), self._handle)
        if bits is None:  # the name before driver 535
            bits = _ask(getattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", None), self._handle)
        return None if bits is None else [reason for bit, reason in _THROTTLE_REASONS.items() if bits & bit]

    def active_nvlinks(self) -> int | None:
        links = range(pynvml.NVML_NVLINK_MAX_LINKS)
        states = [_ask(pynvml.nvmlDeviceGetNvLinkState, self._handle, link) for link in links]
        return sum(map(bool, states)) if any(state is not None for state in states) else None

    def pcie(self) -> str | None:
        generation = _ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, self._handle)
        width = _ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, self._handle)
        return f"gen{generation} x{width}" if generation and width else None

    def path_to(self, other: "NvmlGpu") -> str | None:
        handles = (self._handle, other._handle)
        status = _ask(pynvml.nvmlDeviceGetP2PStatus, *handles, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if status == pynvml.NVML_P2P_STATUS_OK:
            return "NVLink"
        return _PCI_PATHS.get(_ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, *handles))


def _watts(milliwatts: int | None) -> float | None:
    return milliwatts / 1000 if milliwatts else None
