"""Between nodes: puts with signals, and waits for them that always end.

A rank's counterparts have its local index on the other nodes. Step s sends to the one s nodes before it, and
receives from the one s nodes after it.
"""

from typing import NamedTuple

import triton.language as tl

from agg.config import chunks
from agg.config.signal_layout import NETWORK_ROW_BYTES, NetworkTable
from agg.kernels.portable.block_copy import copy_block
from agg.kernels.protocol.emulated_link import EmulatedLink, book_link, wait_for_link
from agg.kernels.protocol.instructions import (
    LANES,
    device_function,
    load_acquire,
    lowest,
    now_ns,
    store_release_sys,
)
from agg.kernels.protocol.nvshmem_device import put_with_signal
from agg.kernels.protocol.signals import FOR_NODES, AbortFlag, keep_waiting

# A rank has a row of 8-byte signals for every rank. Each holds the epoch of the latest call for which it is true.
MAX_PUTS = tl.constexpr(chunks.MAX_PUTS)  # one per put of that rank's shard: it has entered this node
LANDING_FREE = tl.constexpr(chunks.MAX_PUTS)
AT_START = tl.constexpr(chunks.MAX_PUTS + 1)  # counts timed calls instead
_SPARE = tl.constexpr(chunks.MAX_PUTS + 2)  # two of them: the payload of a put that is only a signal
SIGNAL_ROW_BYTES = tl.constexpr(NETWORK_ROW_BYTES)

SIGNALS = tl.constexpr(NetworkTable.SIGNALS.value)
RELAYS = tl.constexpr(NetworkTable.RELAYS.value)
ROUTES = tl.constexpr(NetworkTable.ROUTES.value)
SOURCE, TARGET, TARGET_SIGNALS, SENDER, RECEIVER = map(tl.constexpr, range(5))
ROUTE = tl.constexpr(5)


class Place(NamedTuple):
    """A rank among the nodes."""

    table: tl.tensor
    rank: tl.tensor
    world: tl.tensor
    local_world: tl.tensor


@device_function
def counterpart(place: Place, step: tl.tensor) -> tl.tensor:
    return (place.rank + place.world + step * place.local_world) % place.world


@device_function
def _route(place: Place, step: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(place.table + ROUTES + (step - 1) * ROUTE + field)


@device_function
def _put(
    place: Place, step: tl.tensor, target: tl.tensor, source: tl.tensor, size_bytes: tl.tensor,
    slot: tl.tensor, epoch: tl.tensor, NVSHMEM: tl.constexpr,
) -> None:  # fmt: skip
    """Without NVSHMEM the bytes are there already, and this only signals."""
    signal = _route(place, step, TARGET_SIGNALS) + _route(place, step, SENDER) * SIGNAL_ROW_BYTES + slot * 8
    tl.debug_barrier()
    if NVSHMEM:
        put_with_signal(target, source, size_bytes, signal, epoch, _route(place, step, RECEIVER))
    else:
        lanes = tl.arange(0, LANES)
        store_release_sys(signal + lanes, epoch, lanes == 0)


@device_function
def send_signal(place: Place, step: tl.tensor, slot: tl.tensor, epoch: tl.tensor, NVSHMEM: tl.constexpr) -> None:
    """As a tiny put, since NVSHMEM's bare signal is for one thread and Triton has only whole CTAs."""
    spare = tl.load(place.table + SIGNALS) + place.rank * SIGNAL_ROW_BYTES + _SPARE * 8
    _put(place, step, spare, spare + 8, tl.full((), 8, tl.int64), slot, epoch, NVSHMEM)


@device_function
def send_rows(
    place: Place, link: EmulatedLink | None, step: tl.tensor, slot: tl.tensor, epoch: tl.tensor,
    abort_flag: AbortFlag, rows_per_rank: tl.tensor, row: tl.tensor, rows: tl.tensor, row_vectors: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Put `rows` of the staged shard into the same place at the receiver. Returns once they have been read."""
    offset = (_route(place, step, SENDER) * rows_per_rank + row) * row_vectors * 16
    source, target = _route(place, step, SOURCE) + offset, _route(place, step, TARGET) + offset
    size_bytes = rows.to(tl.int64) * row_vectors * 16
    healthy = tl.full((), True, tl.int1)
    if not CONST.nvshmem:
        booking = book_link(link, size_bytes)
        copy_block(source, target, row_vectors, rows, row_vectors, CONST)
        healthy = wait_for_link(link, booking, size_bytes, abort_flag, counterpart(place, step))
    if healthy:
        _put(place, step, target, source, size_bytes, slot, epoch, CONST.nvshmem)
    return healthy


@device_function
def relay_signal(place: Place, owner: tl.tensor, slot: tl.tensor, epoch: tl.tensor) -> None:
    """Pass a counterpart's signal on to the ranks of this node, which poll only their own memory."""
    ranks = tl.arange(0, LANES)
    others = (ranks < place.local_world) & (ranks != place.rank % place.local_world)
    rows = tl.load(place.table + RELAYS + ranks, mask=others, other=0)
    tl.debug_barrier()
    store_release_sys(rows + (owner - owner % place.local_world) * SIGNAL_ROW_BYTES + slot * 8, epoch, others)


@device_function
def _first_missing(signals: tl.tensor, first: tl.tensor, epoch: tl.tensor) -> tl.tensor:
    """A slot that the latest shapes did not use may be any number of calls old, so only 0 or 1 ahead counts."""
    slots = tl.arange(0, LANES)
    polled = (slots >= first) & (slots < _SPARE)
    ahead = load_acquire(signals + 2 * slots, polled, "sys") - epoch
    return lowest(tl.where(polled & ((ahead == 0) | (ahead == 1)) | (slots < first), _SPARE, slots))


@device_function
def wait_for_signals(
    place: Place, sender: tl.tensor, first: tl.tensor, last: tl.tensor, epoch: tl.tensor,
    abort_flag: AbortFlag, cause: tl.constexpr, PATIENCE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Acquire `sender`'s slots `first` to `last`. Returns the first that is not set: at most `last` on an abort."""
    signals = (tl.load(place.table + SIGNALS) + sender * SIGNAL_ROW_BYTES).to(tl.pointer_type(tl.int32))
    since_ns = now_ns()
    healthy = tl.full((), True, tl.int1)
    missing = _first_missing(signals, first, epoch)
    while healthy & (missing <= last):
        healthy = keep_waiting(abort_flag, since_ns, cause, sender, missing, PATIENCE)
        missing = _first_missing(signals, first, epoch)
    return missing


@device_function
def meet_counterparts(place: Place, sample: tl.tensor, abort_flag: AbortFlag, NVSHMEM: tl.constexpr) -> None:
    """With a barrier of each node after it, this is a barrier of all ranks."""
    slot, step = tl.full((), AT_START, tl.int32), tl.full((), 1, tl.int32)
    while step * place.local_world < place.world:
        send_signal(place, step, slot, sample, NVSHMEM)
        wait_for_signals(place, counterpart(place, step), slot, slot, sample, abort_flag, FOR_NODES, 1)
        step += 1
