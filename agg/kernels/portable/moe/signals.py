"""The steps that a dispatch and a combine add to the protocol, each with the hazard that it prevents."""

import triton.language as tl

from agg.kernels.portable.moe.tables import Mailbox, Tables
from agg.kernels.protocol.call import LONGEST_WAIT, Call, keep_waiting_for
from agg.kernels.protocol.exchange import PEER_FLAGS, peer_word, sender
from agg.kernels.protocol.instructions import (
    LANES,
    device_function,
    load_acquire,
    loop_bound,
    lowest,
    now_ns,
    store_release_sys,
)
from agg.kernels.protocol.signals import FOR_PARTIAL, FOR_TILES, FOR_TOKENS, begin_add, wait_until

# The counters, a cache line each. From PANELS on there are two per panel: of its tiles, and of its sums.
LEFT, NEXT_SORT, SORTED, REPORTED, NEXT_SEND, NEXT_INDEX, INDEXED = (tl.constexpr(32 * line) for line in range(7))
NEXT_ROW, NEXT_TILE, NEXT_POISON, NEXT_SUM, PANELS = (tl.constexpr(32 * line) for line in range(7, 12))


@device_function
def begin_claim(tables: Tables, counter: tl.tensor) -> tl.tensor:
    """Only a running CTA holds work, so none waits on an absent one."""
    return begin_add(tables.counters + counter, 1)


@device_function
def leave(tables: Tables) -> None:
    """Every CTA ends here, even after an abort, so the last may clear the counters for the next call."""
    tl.debug_barrier()
    if tl.atomic_add(tables.counters + LEFT, 1, sem="acq_rel", scope="gpu") == tl.num_programs(0) - 1:
        for first in range(0, loop_bound(tables.counter_words), LANES):
            words = first + tl.arange(0, LANES)
            tl.store(tables.counters + words, 0, mask=words < tables.counter_words)


@device_function
def release_work(tables: Tables, counter: tl.tensor, items: tl.tensor) -> None:
    """The barrier puts all this CTA's stores before the count, and so before any flag that follows from it."""
    tl.debug_barrier()
    tl.atomic_add(tables.counters + counter, items, sem="release", scope="gpu")


@device_function
def ends_work(tables: Tables, counter: tl.tensor, items: tl.tensor, total: tl.tensor) -> tl.tensor:
    """As `release_work`, of at least one item. True in the CTA that completes the `total`, which may signal it."""
    tl.debug_barrier()
    return tl.atomic_add(tables.counters + counter, items, sem="acq_rel", scope="gpu") + items == total


@device_function
def acquire_work(call: Call, tables: Tables, counter: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Of items that this rank's other CTAs have claimed, or are sure to. False if the abort came first."""
    return wait_until(tables.counters + counter, total, call.abort_flag, FOR_TILES, "gpu", LONGEST_WAIT)


@device_function
def _first_late(call: Call, flags: tl.tensor, sources: tl.tensor, polled: tl.tensor) -> tl.tensor:
    epochs = load_acquire(flags, polled, "sys")
    return lowest(tl.where(polled & (epochs != call.epoch), sources, call.exchange.world))


@device_function
def _acquire(
    call: Call, flags: tl.tensor, sources: tl.tensor, polled: tl.tensor, cause: tl.constexpr, row: tl.tensor
) -> tl.tensor:
    """A flag for each lane. False if the abort came first."""
    since_ns, late = now_ns(), _first_late(call, flags, sources, polled)
    healthy = tl.full((), True, tl.int1)
    while healthy & (late < call.exchange.world):
        healthy = keep_waiting_for(call, since_ns, cause, late, row)
        late = _first_late(call, flags, sources, polled)
    return healthy


@device_function
def release_routing(call: Call, mailbox: Mailbox) -> None:
    """Tell every rank, also one that gets no token, that its headers and entries are whole."""
    peers = tl.arange(0, LANES)
    present = peers < call.exchange.world
    flags = tl.load(mailbox.peers + peers, mask=present, other=0)
    store_release_sys(flags + sender(call.exchange, peers) * 8, call.epoch, present)


@device_function
def acquire_routing(call: Call, mailbox: Mailbox) -> tl.tensor:
    """Until a source's flag is set, its part of the mailbox holds an earlier call's routing."""
    sources, flags = tl.arange(0, LANES), mailbox.own.to(tl.pointer_type(tl.int32))
    return _acquire(call, flags + sources * 2, sources, sources < call.exchange.world, FOR_TOKENS, 0)


@device_function
def release_tokens(call: Call, peer: tl.tensor, slots: tl.tensor, sent: tl.tensor) -> None:
    """Each slot has a flag. The barrier puts all this CTA's stores before them."""
    flags = tl.load(peer_word(call.exchange, peer, PEER_FLAGS))
    tl.debug_barrier()
    store_release_sys(flags + slots * 4, call.epoch, sent)


@device_function
def acquire_tokens(call: Call, slots: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Until its flag is set, a slot holds an earlier call's token. This rank's own are read where they lie."""
    exchange = call.exchange
    sources = slots // exchange.rows_per_rank
    return _acquire(call, exchange.flags + slots, sources, wanted & (sources != exchange.rank), FOR_TOKENS, 0)


@device_function
def release_panel(call: Call, panel: tl.tensor) -> None:
    """Tell every rank, also one that has no token here, that these columns of its sums are whole."""
    exchange, peers = call.exchange, tl.arange(0, LANES)
    present = peers < exchange.world
    flags = tl.load(peer_word(exchange, peers, PEER_FLAGS), mask=present, other=0)
    store_release_sys(flags + (panel * exchange.world + sender(exchange, peers)) * 4, call.epoch, present)


@device_function
def acquire_panel(call: Call, panel: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Until a source's flag is set, these columns of its part of the buffer hold an earlier call's."""
    exchange, sources = call.exchange, tl.arange(0, LANES)
    flags = exchange.flags + panel * exchange.world + sources
    return _acquire(call, flags, sources, sources < exchange.world, FOR_PARTIAL, row)
