"""A CUDA driver and an NVML for two GPUs, which the two number in opposite orders."""

from types import SimpleNamespace

import pynvml
from cuda.bindings.driver import CUdevice_attribute

UUIDS = [f"GPU-{digit * 8}-{digit * 4}-{digit * 4}-{digit * 4}-{digit * 12}" for digit in "12"]
PCI_IDS = ["0000:3B:00.0", "0000:1A:00.0"]


def stand_in_cuda(monkeypatch, clock_khz=1_980_000):
    driver = SimpleNamespace(
        CUdevice_attribute=CUdevice_attribute,
        cuDeviceGet=lambda index: (0, index),
        cuDeviceGetAttribute=lambda which, device: (0, {13: clock_khz}[which]),
        cuDeviceGetUuid=lambda device: (0, SimpleNamespace(bytes=bytes([0x11 * (device + 1)] * 16))),
        cuDeviceGetPCIBusId=lambda size, device: (0, f"{PCI_IDS[device]}\0".encode().ljust(size)),
    )
    monkeypatch.setattr("agg.comm.topology._driver", lambda: driver)


def stand_in_nvml(monkeypatch, **answers):
    """`answers` are by function, less `nvmlDeviceGet`, and take a GPU's UUID. NVML supports no other."""

    def unsupported(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    for name in dir(pynvml):
        if name.startswith(("nvmlDeviceGet", "nvmlSystemGet", "nvmlInit")):
            monkeypatch.setattr(pynvml, name, unsupported)
    for name, answer in ({"HandleByUUID": lambda uuid: uuid} | answers).items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answer)
