"""Repeating a launch through the driver alone.

Triton's launcher converts every argument and encodes every descriptor on each call. Here it runs once, into a
graph that is never launched, and the driver is then handed the parameters that the graph's node holds.
"""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint, c_void_p

import torch

from agg.errors import AggError

_NON_BLOCKING = 1
# Leaves alone a capture that the caller has under way.
_RELAXED = 2
_ONE_CAPTURE = threading.Lock()


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("sizes", c_uint * 7),  # of the grid, a CTA and its shared memory
        ("parameters", c_void_p),
        ("extra", c_void_p),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


@functools.cache
def load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        raise AggError(f"The driver refused to launch a kernel, with CUDA error {status}.")


@functools.cache
def _capturing_stream(device: int) -> c_void_p:
    """Not of torch's pool, whose streams the caller may be using."""
    stream = c_void_p()
    _check(load_driver().cuStreamCreate(byref(stream), _NON_BLOCKING))
    return stream


class Replay:
    """`launch` starts one kernel on the stream that it is given. Calling this starts it on the current one."""

    def __init__(self, launch: Callable[[int | None], object]) -> None:
        self._device = torch.cuda.current_device()
        cuda, stream = load_driver(), _capturing_stream(self._device)
        graph, node, facts = c_void_p(), c_void_p(), _KernelNode()
        with _ONE_CAPTURE:
            _check(cuda.cuStreamBeginCapture_v2(stream, _RELAXED))
            try:
                launch(stream.value)
            finally:
                status = cuda.cuStreamEndCapture(stream, byref(graph))
        _check(status)
        weakref.finalize(self, cuda.cuGraphDestroy, graph).atexit = False
        _check(cuda.cuGraphGetNodes(graph, byref(node), byref(c_size_t(1))))
        _check(cuda.cuGraphKernelNodeGetParams_v2(node, byref(facts)))
        self._start = functools.partial(cuda.cuLaunchKernel, c_void_p(facts.function), *facts.sizes)
        self._parameters, self._extra = c_void_p(facts.parameters), c_void_p(facts.extra)

    def __call__(self) -> None:
        stream = c_void_p(torch._C._cuda_getCurrentRawStream(self._device))
        _check(self._start(stream, self._parameters, self._extra))
