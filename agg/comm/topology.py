"""What the machine has, learnt without importing torch or making a CUDA context."""

import ctypes
import platform
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from agg.config.device import NOMINAL_H100, DeviceSpec

# Values of CUdevice_attribute.
_CLOCK_KHZ, _SM_COUNT, _ARCH_MAJOR, _ARCH_MINOR, _SHARED_BYTES_PER_CTA = 13, 16, 75, 76, 97


class GpuIdentity(NamedTuple):
    uuid: str
    pci_id: str


def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def count_gpus() -> int:
    count = ctypes.c_int()
    driver = _driver()
    return count.value if driver and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 else 0


def _device(index: int) -> tuple[ctypes.CDLL, ctypes.c_int] | None:
    driver, device = _driver(), ctypes.c_int()
    return (driver, device) if driver and driver.cuDeviceGet(ctypes.byref(device), index) == 0 else None


def _attribute(driver: ctypes.CDLL, device: ctypes.c_int, which: int) -> int:
    """0 if the driver lacks it."""
    value = ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(value), which, device)
    return value.value


def describe_gpu(index: int) -> DeviceSpec | None:
    if not (found := _device(index)):
        return None
    driver, device = found
    name, memory_bytes = ctypes.create_string_buffer(256), ctypes.c_size_t()
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), device)
    return DeviceSpec(
        name=name.value.decode(),
        arch=10 * _attribute(*found, _ARCH_MAJOR) + _attribute(*found, _ARCH_MINOR),
        sm_count=_attribute(*found, _SM_COUNT),
        shared_bytes=_attribute(*found, _SHARED_BYTES_PER_CTA),
        memory_bytes=memory_bytes.value,
    )


def can_access_peer(index: int, peer: int) -> bool:
    found, other, can = _device(index), _device(peer), ctypes.c_int()
    if found and other:
        found[0].cuDeviceCanAccessPeer(ctypes.byref(can), found[1], other[1])
    return bool(can.value)


def clock_mhz(index: int) -> float | None:
    """The SMs' maximum."""
    found = _device(index)
    return _attribute(*found, _CLOCK_KHZ) / 1000 if found else None


def gpu_identity(index: int) -> GpuIdentity | None:
    if not (found := _device(index)):
        return None
    driver, device = found
    raw_uuid, pci_id = ctypes.create_string_buffer(16), ctypes.create_string_buffer(32)
    driver.cuDeviceGetUuid(raw_uuid, device)
    driver.cuDeviceGetPCIBusId(pci_id, len(pci_id), device)
    return GpuIdentity(f"GPU-{uuid.UUID(bytes=raw_uuid.raw)}", pci_id.value.decode())


def free_host_bytes() -> int:
    """What the kernel says is available, within this container's limit if it has one."""
    facts = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(facts["MemAvailable"].split()[0]) * 1024
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2 and v1
        with suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()))
    return free


def interpreter_device(world: int) -> DeviceSpec:
    name = f"{platform.machine()} CPU (Triton interpreter)"
    return replace(NOMINAL_H100, name=name, memory_bytes=free_host_bytes() // world)
