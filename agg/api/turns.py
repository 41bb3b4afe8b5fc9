"""Keeping a workspace's calls in one order: between threads, between streams and between ranks."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from agg.comm.driver import bind_thread
from agg.comm.fabric import Fabric
from agg.comm.ledger import Ledger
from agg.errors import AggError, BadInput, OutOfStep, PeerTimeout

T = TypeVar("T")

# As the ledger knows the calls.
REFUSED, GATHER_MATMUL, MATMUL_SCATTER, GATHER, MEETING, UNFUSED_GATHER, UNFUSED_SCATTER = range(7)
_NAMES = (
    "a call that it refused",
    "all_gather_matmul",
    "matmul_reduce_scatter",
    "the gather for a weight's gradient",
    "all_gather_matmul",
    "an unfused all-gather",
    "an unfused reduce-scatter",
)
_EXTENT_BITS = 30
_EXTENT_MASK = 2**_EXTENT_BITS - 1


class Prepared(NamedTuple):
    launch: Callable[[], object]
    out: Any
    entry: object  # integers in which the ranks must agree
    held: object = None  # copies of operands: the launch has only their addresses


class Turns:
    """Making it is collective."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric, self._ledger = fabric, Ledger(fabric.bootstrap)
        self._on_gpu = fabric.device.type == "cuda"
        self._fault: AggError | None = None  # that has put the ranks out of step for good
        self._lock = threading.RLock()
        self._stream: torch.cuda.Stream | None = None  # of the latest call
        self._raw_stream = -1

    def alone(self, work: Callable[..., T], *arguments: Any) -> T:
        """Refuses a second thread. If that waited its turn, ranks could run the two calls in different orders."""
        if not self._lock.acquire(False):
            self.count_refusal()
            raise BadInput("Another thread is in a call on this workspace. Give each thread its own.")
        try:
            return work(*arguments)
        finally:
            self._lock.release()

    def take(self, kind: int, shape: torch.Size, prepare: Callable[[], Prepared]) -> Any:
        """Prepares a call on an operand of `shape`, and launches it unless a neighbour has made another."""
        return self.alone(self._take, kind, shape, prepare)

    def _take(self, kind: int, shape: torch.Size, prepare: Callable[[], Prepared]) -> Any:
        self.raise_fault()
        width = shape[-1]
        rows = shape.numel() // (width or 1)
        note = (kind << _EXTENT_BITS | rows & _EXTENT_MASK) << _EXTENT_BITS | width & _EXTENT_MASK
        try:
            if self._on_gpu:
                bind_thread(self._fabric.device)
                if torch._C._cuda_getCurrentRawStream(self._fabric.device.index) != self._raw_stream:
                    self._follow_stream()
            prepared = prepare()
        except PeerTimeout as error:
            self._ledger.enter((REFUSED,), note)
            raise self.explained(error) from None
        except BaseException:
            self._enter((REFUSED,), REFUSED)
            raise
        self._enter((kind, prepared.entry), note)
        self.raise_fault()
        try:
            prepared.launch()
        except PeerTimeout as error:
            raise self.explained(error) from None
        return prepared.out

    def _follow_stream(self) -> None:
        """Calls on two streams would share the buffers. A capture cannot wait for work outside it."""
        stream = torch.cuda.current_stream()
        if not torch.cuda.is_current_stream_capturing():
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream, self._raw_stream = stream, stream.cuda_stream

    def count_refusal(self) -> None:
        """A call that did not launch still counts, or this rank's next call would pair with its peers' last."""
        with self._lock:
            self._enter((REFUSED,), REFUSED)

    def _enter(self, entry: tuple[Any, ...], note: int) -> None:
        if self._ledger.enter(entry, note) is not None and not self._fault:
            self._fault = OutOfStep(self._difference())

    def explained(self, timeout: PeerTimeout) -> AggError:
        """A timeout ends the workspace's service. By then the ledger may show its cause."""
        self._fault = type(timeout)(f"{timeout} {self._difference()}".strip())
        return self._fault

    def _difference(self) -> str:
        if not (found := self._ledger.first_difference()):
            return ""
        uneven = {found.own_note >> 2 * _EXTENT_BITS, found.their_note >> 2 * _EXTENT_BITS} == {
            MEETING,
            GATHER_MATMUL,
        }
        remedy = (
            "Pass rows that differ between ranks as a DTensor" if uneven else "Make the same calls on every rank"
        )
        return (
            f"Ranks {self._fabric.rank} and {found.rank} differ in their calls at number {found.call}: here it is "
            f"{_described(found.own_note)}, and there {_described(found.their_note)}. {remedy}, in a new workspace."
        )

    def raise_fault(self) -> None:
        if self._fault:
            raise type(self._fault)(*self._fault.args)


def _described(note: int) -> str:
    name, rows, width = _NAMES[note >> 2 * _EXTENT_BITS], note >> _EXTENT_BITS & _EXTENT_MASK, note & _EXTENT_MASK
    return f"{name} on {rows} rows of {width}" if note else name
