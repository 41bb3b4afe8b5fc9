"""What the machine has, learnt without importing torch or making a CUDA context."""

import platform
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from agg.config.device import NOMINAL_H100, DeviceSpec


class GpuIdentity(NamedTuple):
    uuid: str
    pci_id: str


def _driver() -> Any:
    """None without a driver or a GPU. Its calls return a status, and an answer that is None if they failed."""
    from cuda.bindings import driver  # a tenth of a second, which commands that ask for no GPU are spared

    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:  # there is no libcuda
        return None
    return None if status else driver


def count_gpus() -> int:
    driver = _driver()
    return (driver.cuDeviceGetCount()[1] or 0) if driver else 0


def _device(index: int) -> tuple[Any, Any] | None:
    if not (driver := _driver()):
        return None
    status, device = driver.cuDeviceGet(index)
    return None if status else (driver, device)


def _attribute(driver: Any, device: Any, name: str) -> int:
    """0 if the driver lacks it."""
    which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return driver.cuDeviceGetAttribute(which, device)[1] or 0


def _text(buffer: bytes | None) -> str:
    """The bindings return the whole buffer, with the padding after the string's end."""
    return (buffer or b"").partition(b"\0")[0].decode()


def describe_gpu(index: int) -> DeviceSpec | None:
    if not (found := _device(index)):
        return None
    driver, device = found
    return DeviceSpec(
        name=_text(driver.cuDeviceGetName(256, device)[1]),
        arch=10 * _attribute(*found, "COMPUTE_CAPABILITY_MAJOR") + _attribute(*found, "COMPUTE_CAPABILITY_MINOR"),
        sm_count=_attribute(*found, "MULTIPROCESSOR_COUNT"),
        shared_bytes=_attribute(*found, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        memory_bytes=driver.cuDeviceTotalMem(device)[1] or 0,
    )


def can_access_peer(index: int, peer: int) -> bool:
    found, other = _device(index), _device(peer)
    return bool(found and other and found[0].cuDeviceCanAccessPeer(found[1], other[1])[1])


def has_peer_atomics(index: int, peer: int) -> bool:
    """NVLink has them, and PCIe does not."""
    found, other = _device(index), _device(peer)
    if not (found and other):
        return False
    which = found[0].CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    return bool(found[0].cuDeviceGetP2PAttribute(which, found[1], other[1])[1])


def clock_mhz(index: int) -> float | None:
    """The SMs' maximum."""
    found = _device(index)
    return _attribute(*found, "CLOCK_RATE") / 1000 if found else None


def gpu_identity(index: int) -> GpuIdentity | None:
    if not (found := _device(index)):
        return None
    driver, device = found
    status, raw = driver.cuDeviceGetUuid(device)
    pci_id = _text(driver.cuDeviceGetPCIBusId(32, device)[1])
    return GpuIdentity(f"GPU-{uuid.UUID(bytes=bytes(16) if status else raw.bytes)}", pci_id)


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
