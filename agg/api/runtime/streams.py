"""Putting calls that are made on different streams in the order that the host made them."""

import functools

import torch


class StreamOrder:
    """The streams on which some calls may still be running."""

    def __init__(self) -> None:
        self._streams: dict[int, torch.cuda.Stream] = {}  # by their raw handles

    def enter(self, raw_stream: int, waits: bool = True) -> None:
        """Before a call on the current stream, which then `waits` for the others. A capture cannot."""
        streams = self._streams
        if (raw_stream in streams and (len(streams) == 1 or not waits)) or torch.cuda.is_current_stream_capturing():
            return
        stream = torch.cuda.current_stream()
        if waits:
            self._streams = {}
            for earlier in [one for raw, one in streams.copy().items() if raw != raw_stream]:
                stream.wait_stream(earlier)
        self._streams[raw_stream] = stream


class SharedGpu:
    """The open workspaces on one GPU, whose kernels hold their SMs while they wait for other ranks.

    If two filled the GPU in opposite orders on two ranks, each would keep out the one that the other waits for. So
    unless all fit at once, their calls take turns.
    """

    def __init__(self, sm_count: int) -> None:
        self.free_sms = sm_count  # a workspace takes its own from these, and gives them back when it is closed
        self._order = StreamOrder()

    def enter(self, raw_stream: int) -> None:
        self._order.enter(raw_stream, self.free_sms < 0)


@functools.cache
def shared_gpu(index: int) -> SharedGpu:
    return SharedGpu(torch.cuda.get_device_properties(index).multi_processor_count)
