"""Between nodes: puts with signals, and waits for them that always end.

A rank's counterparts have its local index on the other nodes. Step s sends to the one s nodes before it, and
receives from the one s nodes after it.
"""

from typing import NamedTuple

import triton.language as tl

from agg.config import chunks
from agg.config.exchange_layout import BUFFERS, NETWORK_ROW_BYTES, NetworkTable
from agg.kernels.protocol.instructions import (
    LANES,
    device_function,
    load_acquire,
    lowest,
    now_ns,
    store_release_sys,
)
from agg.kernels.protocol.nvshmem_device import put_with_signal, quiet
from agg.kernels.protocol.signals import FOR_NODES, AbortFlag, keep_waiting

# A rank has a row of 8-byte signals for every rank. Each holds the epoch of the latest call for which it is true.
MAX_PUTS = tl.constexpr(chunks.MAX_PUTS)  # in each buffer, one per put of that rank's shard: it has landed
STARTED = tl.constexpr(BUFFERS * chunks.MAX_PUTS)
AT_START = tl.constexpr(STARTED.value + 1)  # counts timed calls instead
_SPARE = tl.constexpr(STARTED.value + 2)  # two of them: the payload of a put that is only a signal
SIGNAL_ROW_BYTES = tl.constexpr(NETWORK_ROW_BYTES)

SIGNALS = tl.constexpr(NetworkTable.SIGNALS.value)
ROUTES = tl.constexpr(NetworkTable.ROUTES.value)
TARGET, TARGET_SIGNALS, SENDER, RECEIVER, ROUTE = map(tl.constexpr, range(5))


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
def route_field(place: Place, step: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(place.table + ROUTES + (step - 1) * ROUTE + field)


@device_function
def put_signalled(
    place: Place, step: tl.tensor, target: tl.tensor, source: tl.tensor, size_bytes: tl.tensor,
    slot: tl.tensor, epoch: tl.tensor, NVSHMEM: tl.constexpr,
) -> None:  # fmt: skip
    """Without NVSHMEM the bytes are there already, and this only signals. `finish_puts` must follow."""
    signal = (
        route_field(place, step, TARGET_SIGNALS) + route_field(place, step, SENDER) * SIGNAL_ROW_BYTES + slot * 8
    )
    tl.debug_barrier()
    if NVSHMEM:
        put_with_signal(target, source, size_bytes, signal, epoch, route_field(place, step, RECEIVER))
    else:
        lanes = tl.arange(0, LANES)
        store_release_sys(signal + lanes, epoch, lanes == 0)


@device_function
def finish_puts(NVSHMEM: tl.constexpr) -> None:
    """Otherwise a later call could write over a put's source, or its signal could overtake this one's."""
    if NVSHMEM:
        quiet()


@device_function
def send_signal(place: Place, step: tl.tensor, slot: tl.tensor, epoch: tl.tensor, NVSHMEM: tl.constexpr) -> None:
    """As a tiny put, since NVSHMEM's bare signal is for one thread and Triton has only whole CTAs."""
    spare = tl.load(place.table + SIGNALS) + place.rank * SIGNAL_ROW_BYTES + _SPARE * 8
    put_signalled(place, step, spare, spare + 8, tl.full((), 8, tl.int64), slot, epoch, NVSHMEM)


@device_function
def _first_missing(
    signals: tl.tensor, first: tl.tensor, last: tl.tensor, least: tl.tensor, AHEAD: tl.constexpr
) -> tl.tensor:
    slots = tl.arange(0, LANES)
    polled = (slots >= first) & (slots <= last)
    ahead = load_acquire(signals + 2 * slots, polled, "sys") - least
    return lowest(tl.where(polled & ((ahead < 0) | (ahead > AHEAD)), slots, last + 1))


@device_function
def wait_for_signals(
    place: Place, sender: tl.tensor, first: tl.tensor, last: tl.tensor, least: tl.tensor, AHEAD: tl.constexpr,
    abort_flag: AbortFlag, cause: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Acquire `sender`'s slots `first` to `last`, at `least` or up to AHEAD more. False if the abort came first."""
    signals = (tl.load(place.table + SIGNALS) + sender * SIGNAL_ROW_BYTES).to(tl.pointer_type(tl.int32))
    since_ns = now_ns()
    healthy = tl.full((), True, tl.int1)
    missing = _first_missing(signals, first, last, least, AHEAD)
    while healthy & (missing <= last):
        healthy = keep_waiting(abort_flag, since_ns, cause, sender, missing % MAX_PUTS)
        missing = _first_missing(signals, first, last, least, AHEAD)
    return healthy


@device_function
def meet_counterparts(place: Place, sample: tl.tensor, abort_flag: AbortFlag, NVSHMEM: tl.constexpr) -> None:
    """With a barrier of each node after it, this is a barrier of all ranks."""
    slot, step = tl.full((), AT_START, tl.int32), tl.full((), 1, tl.int32)
    while step * place.local_world < place.world:
        send_signal(place, step, slot, sample, NVSHMEM)
        wait_for_signals(place, counterpart(place, step), slot, slot, sample, 1, abort_flag, FOR_NODES)
        step += 1
    finish_puts(NVSHMEM)
