"""The current GPU, and the driver calls that torch lacks."""

import ctypes
import threading

import torch

from agg.config.device import DeviceSpec
from agg.errors import AggError, BadInput

_THREAD = threading.local()


def describe_current_gpu(device: torch.device) -> DeviceSpec:
    facts = torch.cuda.get_device_properties(device)
    spec = DeviceSpec(
        name=facts.name,
        arch=10 * facts.major + facts.minor,
        sm_count=facts.multi_processor_count,
        shared_bytes=facts.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        memory_bytes=torch.cuda.mem_get_info(device)[0],
    )
    spec.check_supported()
    return spec


def bind_thread(device: torch.device) -> None:
    """Autograd's thread may have no context yet, and Triton encodes descriptors before it makes one current."""
    if (current := torch._C._cuda_getDevice()) != device.index:
        raise BadInput(
            f"The workspace is on {device}, and the current GPU is {current}. Call torch.cuda.set_device."
        )
    if getattr(_THREAD, "has_context", False):
        return
    driver, context, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_int()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    if not context and (
        status := driver.cuDeviceGet(ctypes.byref(handle), device.index)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle)
        or driver.cuCtxSetCurrent(context)
    ):
        raise AggError(f"The driver refused this thread a context on {device}, with CUDA error {status}.")
    _THREAD.has_context = True


def copy_async(target: int, source: int, size_bytes: int, stream: int) -> None:
    """Between plain addresses: for a tensor on a peer's GPU, torch would make a context there."""
    arguments = map(ctypes.c_uint64, (target, source, size_bytes, stream))
    if status := ctypes.CDLL("libcuda.so.1").cuMemcpyAsync(*arguments):
        raise AggError(f"The driver refused a copy of {size_bytes:,} bytes, with CUDA error {status}.")
