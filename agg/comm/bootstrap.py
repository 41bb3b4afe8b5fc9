"""Small values between the ranks' hosts, with a deadline that names who is missing."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from agg.comm.watchdog import Heartbeat
from agg.config.device import DeviceSpec
from agg.errors import AggError, BadInput, PeerTimeout, first_line

T = TypeVar("T")

# Ranks import torch at different speeds, and a cold compilation can take minutes on a busy node.
START_GRACE_S = 8.0
COMPILE_GRACE_S = 600.0
# How often a waiting rank looks for who is late.
_LOOK_S = 0.2


class RefusedTogether(BadInput):
    """Every rank raises this at the same point, so the ranks can still part in good order."""


class GivenUp(Exception):
    """A rank could not do its part and said so. Every rank raises this at the same point."""


def machine_name() -> str:
    """Containers on one host count as machines of their own."""
    spaces = (os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid"))
    return Path("/proc/sys/kernel/random/boot_id").read_text() + " ".join(spaces)


class Bootstrap:
    """Goes through torchrun's store: unlike a collective's timeout, it shows which rank is late."""

    def __init__(self, rank: int, size: int, timeout_s: float, store: dist.Store | None) -> None:
        self.rank, self.size, self.timeout_s, self.store = rank, size, timeout_s, store
        self._exchanges = 0
        self.shape = ""  # that the ranks are at, for messages
        self._on_one_machine: bool | None = None
        self.heartbeat: Heartbeat | None = None

    @classmethod
    def alone(cls, timeout_s: float) -> "Bootstrap":
        return cls(0, 1, timeout_s, None)

    @classmethod
    def from_torchrun(cls, timeout_s: float, attempt: str) -> "Bootstrap":
        patience = timedelta(seconds=timeout_s + START_GRACE_S)
        try:
            store, rank, size = next(dist.rendezvous("env://", timeout=patience))
        except dist.DistError as error:
            reason = first_line(error)
            raise PeerTimeout(f"This rank could not reach torchrun: {reason}") from None
        store = dist.PrefixStore(f"agg/{attempt}", store)
        bootstrap = cls(rank, size, timeout_s, store)
        if size > 1:
            bootstrap.heartbeat = Heartbeat(store, rank)
            bootstrap.heartbeat.when_unanswered(patience.total_seconds(), bootstrap._leave_frozen_store)
        return bootstrap

    def _leave_frozen_store(self) -> None:
        """A call to a store that has frozen blocks for good, and holds off every signal."""
        where = f"Shape {self.shape}: " if self.shape else ""
        sys.stderr.write(f"agg: {where}Rank {self.rank} gets no answer from torchrun on the node of rank 0.\n")
        sys.stderr.flush()
        os._exit(AggError.status)

    def exchange(self, value: Any, what: str, grace_s: float = 0.0) -> list[Any]:
        """Every rank's `value`, as JSON, in rank order. `what` completes "waited for rank 1 to"."""
        return self._values([value, None], what, grace_s)

    def give_up(self, reason: str) -> None:
        """In place of this rank's next exchange, whichever that is. No kernel may be waiting for this rank."""
        self._values([None, reason], "give up", COMPILE_GRACE_S)

    def _values(self, message: list[Any], what: str, grace_s: float) -> list[Any]:
        try:
            messages = (
                self._exchange(self.store, message, what, grace_s)
                if self.store is not None
                else [json.loads(json.dumps(message))]
            )
        except dist.DistError:
            raise PeerTimeout(f"Rank {self.rank} lost torchrun while it waited for the others to {what}.") from None
        if reasons := [reason for _, reason in messages if reason]:
            raise GivenUp(reasons[0])
        return [value for value, _ in messages]

    def _exchange(self, store: dist.Store, value: Any, what: str, grace_s: float) -> list[Any]:
        self._exchanges += 1
        keys = [f"{self._exchanges}/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], json.dumps(value))
        started, looked_s = time.monotonic(), 0.0
        while not store.check(keys):
            waited_s = time.monotonic() - started
            if waited_s > looked_s + _LOOK_S:
                looked_s = waited_s
                absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
                if late := [str(rank) for rank in absent if self._is_late(rank, waited_s, grace_s)]:
                    raise PeerTimeout(
                        f"Rank {self.rank} waited {waited_s:.3g} s for rank {', '.join(late)} to {what}."
                    )
            time.sleep(min(0.01, 0.0001 + waited_s / 10))
        return [json.loads(text) for text in store.multi_get(keys)]

    def _is_late(self, rank: int, waited_s: float, grace_s: float) -> bool:
        """A long grace is for a rank that is busy, and not for one whose process has stopped."""
        if self.heartbeat and self.heartbeat.silent_s(rank) > self.timeout_s + START_GRACE_S:
            return True
        return waited_s > self.timeout_s + grace_s

    def blame(self) -> str:
        """More to say after a timeout, which may have named only a rank that was waiting itself, or none."""
        stopped = self.heartbeat.stopped(range(self.size)) if self.heartbeat else []
        return f" No sign of life comes from rank {', '.join(map(str, stopped))}." if stopped else ""

    def barrier(self, what: str, grace_s: float = 0.0) -> None:
        self.exchange(None, what, grace_s)

    def from_rank_zero(self, make: Callable[[], T], what: str) -> T:
        return self.exchange(make() if self.rank == 0 else None, what)[0]

    @contextmanager
    def together(self, what: str, grace_s: float = 0.0) -> Iterator[None]:
        """If the body refuses on any rank, every rank refuses with the first such message."""
        refusal = None
        try:
            yield
        except AggError as error:
            refusal = str(error)
        for message in self.exchange(refusal, what, START_GRACE_S + grace_s):
            if message:
                raise RefusedTogether(message)

    @property
    def on_one_machine(self) -> bool:
        """Whether all ranks share a kernel, a loopback and a view of each other's processes. Collective."""
        if self._on_one_machine is not None:
            return self._on_one_machine
        first, *others = self.exchange(machine_name(), "name its machine", START_GRACE_S)
        self._on_one_machine = all(other == first for other in others)
        return self._on_one_machine

    def require_one_machine(self, placement: str) -> None:
        if not self.on_one_machine:
            raise RefusedTogether(
                f"The {placement} placement needs all its ranks on one machine, and torchrun spread them over "
                "several. Use --placement gpus, or one machine and --nodes."
            )

    def require_same_device(self, spec: DeviceSpec) -> None:
        self.require_same({"the model": spec.name, "the SM count": spec.sm_count}, "devices")

    def require_same(self, value: dict[str, Any], what: str) -> None:
        """Refuse on every rank, naming the first difference from rank 0."""
        first, *others = self.exchange(value, f"report its {what}", START_GRACE_S)
        for rank, other in enumerate((first, *others)):
            if not isinstance(other, dict):
                raise BadInput(
                    f"Rank {rank} is at another step, such as closing. Make the same calls on every rank."
                )
            for key in first | other:
                if first.get(key) != other.get(key):
                    raise RefusedTogether(
                        f"The ranks differ in their {what}: {key} is {first.get(key, 'not set')} on rank 0 and "
                        f"{other.get(key, 'not set')} on rank {rank}. Give every rank the same."
                    )
