"""What every placement offers to the operators."""

import copy
import ctypes
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from agg.comm.abort_flag import HostAbortFlag
from agg.comm.bootstrap import START_GRACE_S, Bootstrap
from agg.comm.driver import copy_async
from agg.comm.symmetric import Network, Route, Symmetric, make_network, signal_bytes
from agg.comm.watchdog import watchdog
from agg.config.device import DeviceLibrary, DeviceSpec
from agg.config.exchange_layout import SIGNAL_PAD_BYTES
from agg.config.links import Link
from agg.errors import KernelTimeout

# Takes a shard and the gathered buffer to fill.
Gather = Callable[[torch.Tensor, torch.Tensor], None]


class Fabric(ABC):
    """One rank's view of a placement. Allocating, freeing and closing are collective."""

    placement: str
    emulates_peers = False
    shares_device = False
    library: DeviceLibrary | None = None  # for puts between nodes, where the kernel cannot copy them itself

    def __init__(
        self, bootstrap: Bootstrap, world: int, link: Link, device: torch.device, spec: DeviceSpec
    ) -> None:
        self.bootstrap, self.rank, self.world = bootstrap, bootstrap.rank, world
        self.link, self.device, self.spec = link, device, spec
        self.nodes, self.local_world = link.nodes, world // link.nodes
        self.local_rank = self.rank % self.local_world
        self.node_ranks = range(self.rank - self.local_rank, self.rank - self.local_rank + self.local_world)
        self.abort_flag = HostAbortFlag(device, self.rank, bootstrap.timeout_s, self.node_ranks[0])
        self.link_free_at_ns = torch.zeros(1, dtype=torch.int64, device=device)

    @property
    def link_ns_per_byte(self) -> float:
        rate = self.link.rate_limited_bytes_per_s
        return 1e9 / rate if rate else 0.0

    @property
    def whole_link_ns_per_byte(self) -> float:
        """For a baseline: one link that takes as long for all the shards as the slower emulated level."""
        shards = self.world - 1
        return shards and 1e9 * self.link.rate_limited_s(1, self.world) / shards

    @property
    def link_latency_ns(self) -> int:
        """Of one hop on an emulated link."""
        return round(self.link.latency_us * 1000)

    def with_link(self, link: Link) -> "Fabric":
        """The same ranks at another rate, which leaves this fabric as it is for the next row."""
        if link == self.link:
            return self
        rate_limited = copy.copy(self)
        rate_limited.link = link
        return rate_limited

    def with_bootstrap(self, bootstrap: Bootstrap) -> "Fabric":
        """The same ranks and memory, with a timeout and an abort of its own."""
        own = copy.copy(self)
        own.bootstrap, own.abort_flag = (
            bootstrap,
            HostAbortFlag(self.device, self.rank, bootstrap.timeout_s, self.node_ranks[0]),
        )
        return own

    def with_sms(self, most: int) -> "Fabric":
        """The same ranks and memory, whose kernels take at most this many SMs."""
        limited = copy.copy(self)
        limited.spec = replace(self.spec, sm_count=min(most, self.spec.sm_count))
        return limited

    @abstractmethod
    def allocate(self, size_bytes: int) -> Symmetric:
        """The contents are undefined."""

    def free(self, buffer: Symmetric) -> None:
        """Waits until no rank can still be using the buffer."""
        self.settle("finish with a buffer")

    def zeroed(self, size_bytes: int, first_byte: int = 0) -> Symmetric:
        """As `allocate`, and every rank's is zero from `first_byte` on."""
        buffer = self.allocate(size_bytes)
        buffer.local[first_byte:].zero_()
        self.settle("clear its flags")
        return buffer

    def signal_pad(self) -> Symmetric:
        """Zeroed flags, with the address of this rank's own flag on each rank of its node."""
        pad = self.zeroed(SIGNAL_PAD_BYTES)
        # What this rank posts to an emulated peer comes back as that peer's post.
        senders = torch.arange(self.local_world, device=self.device) if self.emulates_peers else self.local_rank
        return Symmetric(pad.local, pad.addresses + 4 * senders, pad.mapped)

    def network(self, buffer: Symmetric | None) -> Network | None:
        """For puts between the ranks' `buffer`, or for signals alone. None on one node. Free its `signals`."""
        if self.nodes == 1:
            return None
        signals = self.zeroed(signal_bytes(self.world))
        routes = [self._route(buffer or signals, signals, step) for step in range(1, self.nodes)]
        return make_network(signals, routes)

    def _route(self, buffer: Symmetric, signals: Symmetric, step: int) -> Route:
        receiver = (self.rank - step * self.local_world) % self.world
        targets = (self._put_address(symmetric, receiver) for symmetric in (buffer, signals))
        return Route(next(targets), next(targets), self.rank, receiver)

    def _put_address(self, buffer: Symmetric, rank: int) -> int:
        """How a put names another node's buffer: in NVSHMEM, by the address of the own one."""
        return buffer.local.data_ptr()

    def emulated_memory(self, size_bytes: int) -> torch.Tensor | None:
        """Where the peers are not real, room for what they send."""
        return None

    def emulate_peers(self, buffer: Symmetric, a: torch.Tensor, offset_bytes: int = 0) -> None:
        """Where the peers are not real, give them their rows of `a`, in stream order."""
        if buffer.emulated is not None:
            rows = buffer.emulated[offset_bytes : offset_bytes + a.nbytes]
            rows.view(a.dtype).view(a.shape).copy_(a, non_blocking=True)

    def own_gather(self, buffer: Symmetric) -> Gather | None:
        """This placement's all-gather, if it has a faster or more usual one than agg's copy."""
        return None

    def copy_from(self, address: int, target: torch.Tensor) -> None:
        """Fill `target` from one of a buffer's addresses with the driver's own copy, in stream order."""
        if self.device.type == "cuda":
            copy_async(target.data_ptr(), address, target.nbytes, torch.cuda.current_stream().cuda_stream)
        else:
            ctypes.memmove(target.data_ptr(), address, target.nbytes)

    def held_bytes(self) -> int | None:
        """Device memory that this rank has asked for and not given back. Call it while the device is idle."""
        if self.device.type != "cuda":
            return None
        # torch would keep a cuBLAS workspace for every stream that a baseline has multiplied on.
        torch._C._cuda_clearCublasWorkspaces()
        return torch.cuda.memory_allocated(self.device)

    def versions(self) -> dict[str, str]:
        return {}

    def close(self) -> None:  # noqa: B027
        """Only after a run in which the ranks stayed in step; otherwise see `abandon`."""

    def abandon(self) -> bool:
        """Let the kernels drain, without any call that needs a peer. False if they do not."""
        self.abort_flag.cancel_waits()
        return self._wait_for_device(None, START_GRACE_S / 2)

    def blocking(self, what: str) -> AbstractContextManager[None]:
        """Put a deadline on a library call that waits for the peers."""
        return watchdog(self.bootstrap.timeout_s + START_GRACE_S, f"On rank {self.rank}, {what}")

    def synchronize(self, event: torch.cuda.Event | None = None) -> None:
        """Wait for `event`, or else the stream, and raise any wait that expired meanwhile."""
        limit_s = self.bootstrap.timeout_s + START_GRACE_S
        finished = self._wait_for_device(event, limit_s)
        self.abort_flag.check()
        if not finished:
            raise KernelTimeout(
                f"Rank {self.rank}'s GPU was still busy after {limit_s:g} s. If it is only slow, raise the timeout."
            )

    def settle(self, what: str) -> None:
        """Return once every rank's device is idle."""
        self.synchronize()
        self.bootstrap.barrier(what)

    def _wait_for_device(self, event: torch.cuda.Event | None, limit_s: float) -> bool:
        """Polls, because a blocking wait would have no deadline and hold off signal handlers."""
        if self.device.type != "cuda":
            return True
        awaited = event or torch.cuda.current_stream(self.device)
        deadline = time.monotonic() + limit_s
        while not awaited.query():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.0001)
        return True
