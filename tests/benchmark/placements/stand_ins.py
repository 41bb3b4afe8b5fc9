"""A CUDA driver and an NVML for two GPUs, which the two number in opposite orders."""

import ctypes
from types import SimpleNamespace

import pynvml

UUIDS = [f"GPU-{digit * 8}-{digit * 4}-{digit * 4}-{digit * 4}-{digit * 12}" for digit in "12"]
PCI_IDS = ["0000:3B:00.0", "0000:1A:00.0"]


def stand_in_cuda(monkeypatch, clock_khz=1_980_000):
    def put(reference, value):
        reference._obj.value = value
        return 0

    driver = SimpleNamespace(
        cuDeviceGet=put,
        cuDeviceGetAttribute=lambda value, which, device: put(value, {13: clock_khz}[which]),
        cuDeviceGetUuid=lambda raw, device: ctypes.memset(raw, 0x11 * (device.value + 1), 16),
        cuDeviceGetPCIBusId=lambda text, size, device: setattr(text, "value", PCI_IDS[device.value].encode()),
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
