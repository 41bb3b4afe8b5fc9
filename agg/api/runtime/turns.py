"""Keeping a workspace's calls in one order: between threads, between streams and between ranks."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from agg.api.runtime.streams import StreamOrder, shared_gpu
from agg.comm.driver import bind_thread
from agg.comm.fabric import Fabric
from agg.comm.ledger import Ledger
from agg.errors import AggError, BadInput, OutOfStep, PeerTimeout

T = TypeVar("T")

# As the ledger knows the calls.
REFUSED, GATHER_MATMUL, MATMUL_SCATTER, GATHER, MEETING, UNFUSED_GATHER, UNFUSED_SCATTER = range(7)
MATMUL_ALL_REDUCE, MOE, WARM_UP = range(7, 10)
_NAMES = (
    "a call that it refused",
    "all_gather_matmul",
    "matmul_reduce_scatter",
    "the gather for a weight's gradient",
    "all_gather_matmul",
    "an unfused all-gather",
    "an unfused reduce-scatter",
    "matmul_all_reduce",
    "moe",
    "warm_up",
)
_EXTENT_BITS = 29  # two of these leave five bits of a signed word for the kind
_EXTENT_MASK = 2**_EXTENT_BITS - 1


# A launch, its result, the integers in which the ranks must agree, and any copies of operands, of which the launch
# has only the addresses. A plain tuple, since a named one would cost each call a third of a microsecond.
Prepared = tuple[Callable[[], object], Any, object, object]


class Turns:
    """Making it is collective."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric, self._ledger = fabric, Ledger(fabric.bootstrap)
        self._on_gpu, self._gpu = fabric.device.type == "cuda", fabric.device.index
        self._fault: AggError | None = None  # that has put the ranks out of step for good
        self._lock = threading.RLock()
        self._streams = StreamOrder()  # calls on two would share the buffers
        if self._on_gpu:
            self._shared = shared_gpu(self._gpu)
            self._shared.free_sms -= fabric.spec.sm_count

    def close(self) -> None:
        if self._on_gpu:
            self._shared.free_sms += self._fabric.spec.sm_count

    def alone(self, work: Callable[[], T]) -> T:
        """For work of several steps, between which no other thread may call."""
        if not self._lock.acquire(False):
            self._refuse_thread()
        try:
            return work()
        finally:
            self._lock.release()

    def take(self, kind: int, shape: torch.Size, prepare: Callable[[], Prepared]) -> Any:
        """Prepares a call on an operand of `shape`, and launches it unless a neighbour has made another."""
        if self._fault:
            self.raise_fault()
        if not self._lock.acquire(False):
            self._refuse_thread()
        try:
            try:
                if self._on_gpu:
                    bind_thread(self._fabric.device)
                    self._streams.enter(raw_stream := torch._C._cuda_getCurrentRawStream(self._gpu))
                    self._shared.enter(raw_stream)
                launch, out, entry, _held = prepare()
            except PeerTimeout:
                self._ledger.enter((REFUSED,), _note(kind, shape))
                raise
            except BaseException:
                self.count_refusal()
                raise
            if self._ledger.enter((kind, entry), _note(kind, shape)) is not None:
                self._fault = OutOfStep(self._difference())
                self.raise_fault()
            launch()
            return out
        except PeerTimeout as error:
            raise self.explained(error) from None
        finally:
            self._lock.release()

    def _refuse_thread(self) -> NoReturn:
        """If it waited its turn, ranks could run the two threads' calls in different orders."""
        self.count_refusal()
        raise BadInput("Another thread is in a call on this workspace. Give each thread its own.")

    def count_refusal(self) -> None:
        """A call that did not launch still counts, or this rank's next call would pair with its peers' last."""
        with self._lock:
            if self._ledger.enter((REFUSED,)) is not None and not self._fault:
                self._fault = OutOfStep(self._difference())

    def explained(self, timeout: PeerTimeout) -> AggError:
        """A timeout ends the workspace's service. By then the ledger may show its cause."""
        self._fault = type(timeout)(f"{timeout} {self._difference()}".strip())
        return self._fault

    def _difference(self) -> str:
        if not (found := self._ledger.first_difference()):
            return ""
        kinds = {note >> 2 * _EXTENT_BITS for note in (found.own_note, found.their_note)}
        remedy = "Make the same calls on every rank"
        if kinds in ({MEETING, GATHER_MATMUL}, {MEETING, UNFUSED_GATHER}):
            remedy = "Pass rows that differ between ranks as a DTensor"
        elif found.own_note == found.their_note:
            remedy += ", with the same shapes and options"
        return (
            f"Ranks {self._fabric.rank} and {found.rank} differ in their calls at number {found.call}: here it is "
            f"{_described(found.own_note)}, and there {_described(found.their_note)}. {remedy}, in a new workspace."
        )

    def raise_fault(self) -> None:
        if self._fault:
            raise type(self._fault)(*self._fault.args)


@functools.lru_cache(maxsize=1024)
def _note(kind: int, shape: torch.Size) -> int:
    """A call in one word: its kind, and its operand's rows and their width."""
    return (kind << _EXTENT_BITS | shape[:-1].numel() & _EXTENT_MASK) << _EXTENT_BITS | shape[-1] & _EXTENT_MASK


def _described(note: int) -> str:
    name, rows, width = _NAMES[note >> 2 * _EXTENT_BITS], note >> _EXTENT_BITS & _EXTENT_MASK, note & _EXTENT_MASK
    return f"{name} on {rows} rows of {width}" if note else name
