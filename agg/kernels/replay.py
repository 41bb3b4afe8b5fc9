"""Repeating a launch through the driver alone.

Triton's launcher converts every argument and encodes every descriptor on each call. Here it runs once, into a
graph that is never launched, and the driver is then handed the parameters that the graph's node holds.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver

from agg.errors import AggError

# Leaves alone a capture that the caller has under way.
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_ONE_CAPTURE = threading.Lock()


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    """What a driver call returns after its status."""
    if returned[0]:
        raise AggError(f"The driver refused to launch a kernel, with CUDA error {int(returned[0])}.")
    return returned[1:]


@functools.cache
def _capturing_stream(device: int) -> int:
    """Not of torch's pool, whose streams the caller may be using."""
    (stream,) = _checked(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
    return int(stream)


def _captured(work: Callable[[int], object], device: int) -> Any:
    """A graph of what `work` puts in the stream that it is given."""
    stream = _capturing_stream(device)
    with _ONE_CAPTURE:
        _checked(driver.cuStreamBeginCapture(stream, _RELAXED))
        try:
            work(stream)
        finally:
            ended = driver.cuStreamEndCapture(stream)
    return _checked(ended)[0]


class GraphReplay:
    """All that `work` puts in a stream, repeated in one call of the driver."""

    def __init__(self, work: Callable[[int], object]) -> None:
        self._work, self._graph = work, None
        if not torch.cuda.is_current_stream_capturing():
            self._instantiate()

    def _instantiate(self) -> Any:
        graph = _captured(self._work, torch.cuda.current_device())
        try:
            (self._graph,) = _checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._graph).atexit = False
        return self._graph

    def __call__(self, stream: int) -> None:
        """A caller's capture cannot take a graph's launch, so it gets the work itself."""
        if torch.cuda.is_current_stream_capturing():
            self._work(stream)
        else:
            _checked(driver.cuGraphLaunch(self._instantiate() if self._graph is None else self._graph, stream))


class Replay:
    """`launch` starts one kernel on the stream that it is given. Calling this starts it on the current one."""

    def __init__(self, launch: Callable[[int | None], object]) -> None:
        self._device = torch.cuda.current_device()
        graph = _captured(launch, self._device)
        weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False
        (node,), _ = _checked(driver.cuGraphGetNodes(graph, 1))
        (kernel,) = _checked(driver.cuGraphKernelNodeGetParams(node))
        # A copy: `kernel.func` points into `kernel`, and does not keep it alive.
        function = driver.CUfunction(int(kernel.func))
        grid = kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ
        block = kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ
        self._start = functools.partial(driver.cuLaunchKernel, function, *grid, *block, kernel.sharedMemBytes)
        self._parameters, self._extra = kernel.kernelParams, kernel.extra  # addresses in the graph's memory

    def __call__(self) -> None:
        _checked(self._start(torch._C._cuda_getCurrentRawStream(self._device), self._parameters, self._extra))
