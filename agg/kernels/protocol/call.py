"""The life of one call: tickets, claims, and the guard on its buffer, each with the hazard that it prevents."""

from typing import NamedTuple

import triton.language as tl

from agg.config.exchange_layout import PortableState
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import (
    NEXT_TILE,
    PARTS_STORED,
    PEER_STARTED,
    ROLES,
    TICKETS,
    Exchange,
    frees_buffer,
    next_epoch,
    peer_word,
    sender,
)
from agg.kernels.protocol.instructions import (
    LANES,
    device_function,
    load_acquire,
    lowest,
    now_ns,
    store_release_sys,
)
from agg.kernels.protocol.signals import (
    FOR_READERS,
    FOR_TILES,
    AbortFlag,
    begin_add,
    finish_add,
    is_raised,
    keep_waiting,
    wait_until,
)

TILES_DONE, NEXT_OWN_CHUNK, NEXT_PUT, CHUNKS_OFFERED, BARRIERS, ROWS_PUT, _ = (
    tl.constexpr(word.value) for word in PortableState
)
# In timeouts. A wait outlasts those that it depends on, so the report names the rank that is really late.
LONGEST_WAIT = tl.constexpr(8)


class Network(NamedTuple):
    """None on one node, where all inter-node code compiles to nothing."""

    table: tl.tensor
    local_world: tl.tensor
    buffer_vectors: tl.tensor  # from the first buffer to the second


class Call(NamedTuple):
    """What every role knows. Each kernel makes it, since a device function of Triton 3.6 cannot return a None."""

    exchange: Exchange
    abort_flag: AbortFlag
    network: Network | None
    network_link: EmulatedLink | None
    ticket: tl.tensor
    epoch: tl.tensor


class CtaRoles(NamedTuple):
    """How many CTAs take each role, in the order of their tickets."""

    comm_ctas: tl.tensor
    inter_ctas: tl.tensor = 0  # of those, how many serve the other nodes first
    copy_ctas: tl.tensor = 0  # the communication CTAs and their helpers
    rejoin: tl.tensor = 0  # 1 if a CTA that has finished its role takes up the other


@device_function
def enter(exchange: Exchange) -> tl.tuple:
    """This CTA's ticket, in the order that they start, and the call's epoch.

    The two share a word, so every CTA has read the old epoch by the time that the last one stores the new.
    """
    shared = (exchange.state + TICKETS).to(tl.pointer_type(tl.int64))
    word = finish_add(begin_add(shared, 1))
    ticket, epoch = word.to(tl.int32), next_epoch(exchange, (word >> 32).to(tl.int32))
    if ticket == tl.num_programs(0) - 1:
        tl.store(shared, epoch.to(tl.int64) << 32)
    return ticket, epoch


@device_function
def node_size(call: Call) -> tl.tensor:
    """The ranks of this node. The peers' table and `started` go by a rank's index among them."""
    size = call.exchange.world
    if call.network is not None:
        size = call.network.local_world
    return size


@device_function
def announce(call: Call, role: tl.tensor) -> None:
    """Record this CTA's role. The first also tells the peers that earlier calls are over, by stream order."""
    tl.store(call.exchange.state + ROLES + tl.program_id(0), call.epoch << 2 | role)
    if call.ticket == 0:
        peers = tl.arange(0, LANES)
        present = peers < node_size(call)
        pads = tl.load(peer_word(call.exchange, peers, PEER_STARTED), mask=present, other=0)
        store_release_sys(pads + sender(call.exchange, peers) % node_size(call) * 4, call.epoch, present)


@device_function
def _first_reader(call: Call) -> tl.tensor:
    peers, size = tl.arange(0, LANES), node_size(call)
    started = load_acquire(call.exchange.started + peers, peers < size, "sys")
    return lowest(tl.where(frees_buffer(started, call.epoch), size, tl.minimum(peers, size)))


@device_function
def wait_for_buffer(call: Call) -> tl.tensor:
    """A slow peer may still be reading what an earlier call left in this buffer.

    While calls alternate between the buffers, the first poll succeeds. False also if an earlier call was aborted.
    """
    raised, since_ns = begin_add(call.abort_flag.raised, 0), now_ns()
    late = _first_reader(call)
    healthy = finish_add(raised) == 0
    while healthy & (late < node_size(call)):
        healthy = keep_waiting(call.abort_flag, since_ns, FOR_READERS, late, 0)
        late = _first_reader(call)
    return healthy


@device_function
def keep_waiting_for(
    call: Call, since_ns: tl.tensor, cause: tl.constexpr, owner: tl.tensor, row: tl.tensor
) -> tl.tensor:
    """As `keep_waiting`, for what a neighbour pushes: `owner` itself, or its counterpart in this node.

    A neighbour that has begun this call may itself be held up, and gets the time to say by whom.
    """
    rank, size = call.exchange.rank, node_size(call)
    begun = tl.load(call.exchange.started + owner % size, volatile=True) - call.epoch >= 0
    late = tl.where(begun, owner, rank - rank % size + owner % size)
    return keep_waiting(call.abort_flag, since_ns, cause, late, row, tl.where(begun, 2, 1))


@device_function
def begin_claim(call: Call, counter: tl.tensor) -> tl.tensor:
    """Ask for the next chunk or tile. Only a running CTA holds work, so none waits on an absent one."""
    return begin_add(call.exchange.state + counter, 1)


@device_function
def claim(call: Call, counter: tl.tensor) -> tl.tensor:
    return finish_add(begin_claim(call, counter))


@device_function
def end_claims(call: Call, counter: tl.tensor, item: tl.tensor, items: tl.tensor, ctas: tl.tensor) -> tl.tensor:
    """Each of the `ctas` ends with one claim past the `items`, even after an abort.

    True in the last, which leaves a 0 for the next call.
    """
    while item < items:
        item = claim(call, counter)
    is_last = item == items + ctas - 1
    if is_last:
        tl.store(call.exchange.state + counter, 0)
    return is_last


@device_function
def release_part(call: Call, split_tile: tl.tensor) -> None:
    tl.debug_barrier()
    tl.atomic_add(call.exchange.state + PARTS_STORED + split_tile, 1, sem="release", scope="gpu")


@device_function
def acquire_parts(call: Call, split_tile: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """Every part has been claimed by now, so each is stored or in the hands of a running CTA.

    False after any abort, which may have left an earlier call's count here.
    """
    counter = call.exchange.state + PARTS_STORED + split_tile
    stored = wait_until(counter, parts, call.abort_flag, FOR_TILES, "gpu", LONGEST_WAIT)
    return stored & (is_raised(call.abort_flag) == 0)


@device_function
def wait_for_wave(call: Call, finished: tl.tensor, whole_tiles: tl.tensor) -> None:
    """Count this CTA's `finished` tiles, 0 or 1, and wait for all those that others have begun.

    Tiles that start together stay within reach of each other in L2. No result depends on this wait.
    """
    state = call.exchange.state
    begun = tl.minimum(tl.atomic_add(state + NEXT_TILE, 0, sem="relaxed"), whole_tiles)
    tl.atomic_add(state + TILES_DONE, finished, sem="relaxed")
    wait_until(state + TILES_DONE, begun, call.abort_flag, FOR_TILES, "gpu", LONGEST_WAIT)


@device_function
def end_tiles(call: Call, item: tl.tensor, items: tl.tensor, ctas: tl.tensor, split_tiles: tl.tensor) -> None:
    """A CTA's last claim follows its waits for parts and waves, so the last of all may clear their counters."""
    if end_claims(call, NEXT_TILE, item, items, ctas):
        tiles = tl.arange(0, LANES)
        tl.store(call.exchange.state + PARTS_STORED + tiles, 0, mask=tiles < split_tiles)
        tl.store(call.exchange.state + TILES_DONE, 0)
