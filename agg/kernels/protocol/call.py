"""The life of one call: tickets, claims, and each ordering step with the hazard it prevents."""

from typing import NamedTuple

import triton.language as tl

from agg.config.tiles import MAX_SPLIT_PARTS
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.instructions import (
    LANES,
    device_function,
    fence_proxy_async,
    load_acquire,
    loop_bound,
    lowest,
    now_ns,
)
from agg.kernels.protocol.network import MAX_PUTS
from agg.kernels.protocol.signals import (
    FOR_READERS,
    FOR_ROWS,
    FOR_SHARD,
    FOR_TILES,
    AbortFlag,
    SignalPad,
    begin_add,
    finish_add,
    keep_waiting,
    post_to_all,
    wait_for_all,
    wait_for_ranks,
    wait_until,
)
from agg.kernels.protocol.trace_events import PER_PIECE, PER_PUT

# The signal pad's topics. Each flag holds the epoch of the latest call for which it is true.
HEAD_READY = tl.constexpr(0)  # the start of every row is staged
SHARD_READY = tl.constexpr(1)
PULLS_DONE = tl.constexpr(2)
AT_BARRIER = tl.constexpr(3)  # counts barriers instead

# The int32 state of one rank. These outlive a call:
EPOCH = tl.constexpr(0)
BARRIERS = tl.constexpr(1)
LAUNCHED = tl.constexpr(2)  # the latest call's COUNTS
# From here on, the last CTA of a call clears it. Busy counters have a cache line each.
TICKETS = tl.constexpr(32)
COUNTS = tl.constexpr(64)
NEXT_PIECE = tl.constexpr(96)
NEXT_PUT = tl.constexpr(97)
NEXT_CHUNK = tl.constexpr(128)
NEXT_TILE = tl.constexpr(160)
PIECES_STAGED = tl.constexpr(192)  # for HEAD_READY and SHARD_READY
CHUNKS_ARRIVED = tl.constexpr(224)
PULLERS_LEFT = tl.constexpr(256)
CTAS_LEFT = tl.constexpr(288)
TILES_DONE = tl.constexpr(320)
PARTS_STORED = tl.constexpr(352)  # per split-K tile
ROWS_ARRIVED = tl.constexpr(352 + MAX_SPLIT_PARTS)  # per row block and segment

# What a call counts: CTAs by their first role, and the rows that it sent to other nodes.
INTRA_ROLE = tl.constexpr(0)
COMPUTE_ROLE = tl.constexpr(1)
INTER_ROLE = tl.constexpr(2)
ROWS_PUT = tl.constexpr(3)
COUNTED = tl.constexpr(4)

# In timeouts. A wait outlasts those that it depends on, so the report names the rank that is really late.
_LONGER_WAIT = tl.constexpr(4)
_LONGEST_WAIT = tl.constexpr(8)


class Setup(NamedTuple):
    """What the host knows about a call."""

    state: tl.tensor
    signal_pad: SignalPad
    abort_flag: AbortFlag
    network: tl.tensor | None  # its table; None on one node, where all inter-node code compiles to nothing
    network_link: EmulatedLink | None
    rank: tl.tensor
    world: tl.tensor
    rows_per_rank: tl.tensor
    segments: tl.tensor  # the pieces in which a row travels
    chunks_per_shard: tl.tensor


class Call(NamedTuple):
    """What every role knows: the `Setup`, and then the epoch, which only the device has.

    Each kernel makes it itself, since a device function of Triton 3.6 cannot return a None.
    """

    state: tl.tensor
    signal_pad: SignalPad
    abort_flag: AbortFlag
    network: tl.tensor | None
    network_link: EmulatedLink | None
    rank: tl.tensor
    world: tl.tensor
    rows_per_rank: tl.tensor
    segments: tl.tensor
    chunks_per_shard: tl.tensor
    epoch: tl.tensor


class CtaRoles(NamedTuple):
    """How many CTAs take each role, in the order of their tickets."""

    comm_ctas: tl.tensor
    inter_ctas: tl.tensor = 0  # of those, how many serve the other nodes first
    stage_ctas: tl.tensor = 0  # the communication CTAs and their helpers
    rejoin: tl.tensor = 0  # 1 if a CTA that has finished its role takes up the other


@device_function
def next_epoch(setup: Setup) -> tl.tensor:
    return tl.load(setup.state + EPOCH) + 1


@device_function
def take_ticket(call: Call, roles: CtaRoles) -> tl.tensor:
    """The first tickets copy, for other nodes before this one: producers run before anything waits for them."""
    ticket = claim(call, TICKETS)
    role = tl.where(ticket < roles.comm_ctas, INTRA_ROLE, COMPUTE_ROLE)
    if call.network is not None:
        role = tl.where(ticket < roles.inter_ctas, INTER_ROLE, role)
    count(call, role, 1)
    return ticket


@device_function
def local_index(call: Call, rank: tl.tensor) -> tl.tensor:
    if call.network is not None:
        rank = rank % call.signal_pad.world
    return rank


@device_function
def other_nodes(call: Call) -> tl.tensor:
    others = tl.full((), 0, tl.int32)
    if call.network is not None:
        others = call.world // call.signal_pad.world - 1
    return others


@device_function
def pulled_chunks(call: Call) -> tl.tensor:
    """Of every shard but the own one and those that land here."""
    return (call.world - 1 - other_nodes(call)) * call.chunks_per_shard


@device_function
def first_chunk_event(call: Call) -> tl.tensor:
    return tl.num_programs(0) * (1 + PER_PIECE) + other_nodes(call) * MAX_PUTS * PER_PUT


@device_function
def begin_claim(call: Call, counter: tl.constexpr) -> tl.tensor:
    """Ask for the next ticket, chunk or tile. Only a running CTA holds work, so none waits on an absent one."""
    return begin_add(call.state + counter, 1)


@device_function
def claim(call: Call, counter: tl.constexpr) -> tl.tensor:
    return finish_add(begin_claim(call, counter))


@device_function
def count(call: Call, what: tl.tensor, amount: tl.tensor) -> None:
    tl.atomic_add(call.state + COUNTS + what, amount, sem="relaxed")


@device_function
def wait_for_readers(call: Call) -> tl.tensor:
    """A slow peer may still be pulling the previous call's shard from the buffer about to be written.

    False also if the abort flag was raised before this call, which then copies and releases nothing.
    """
    raised = begin_add(call.abort_flag.raised, 0)
    free = wait_for_all(call.signal_pad, PULLS_DONE, call.epoch - 1, call.abort_flag, FOR_READERS)
    return free & (finish_add(raised) == 0)


@device_function
def wait_for_shard(call: Call, topic: tl.tensor, peer: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Until the peer has staged this call's shard, its buffer holds the previous one.

    Waits for this rank's own shard too, so that whoever acquires pulled rows may read the own rows beside them.
    """
    ranks = tl.arange(0, LANES)
    wanted = (ranks == local_index(call, peer)) | (ranks == local_index(call, call.rank))
    return wait_for_ranks(call.signal_pad, topic, call.epoch, wanted, call.abort_flag, FOR_SHARD, row)


@device_function
def wait_for_shards(call: Call) -> tl.tensor:
    """As `wait_for_shard`, for every rank."""
    return wait_for_all(call.signal_pad, SHARD_READY, call.epoch, call.abort_flag, FOR_SHARD)


@device_function
def _is_last(call: Call, counter: tl.tensor, ctas: tl.tensor) -> tl.tensor:
    """True in the last of `ctas` to come here, which has then acquired all that the others did before."""
    tl.debug_barrier()
    return tl.atomic_add(call.state + counter, 1, sem="acq_rel", scope="gpu") == ctas - 1


@device_function
def release_staged(call: Call, topic: tl.tensor, pieces: tl.tensor) -> None:
    """Tell the peers when the head of the shard, or all of it, is staged."""
    if _is_last(call, topic + PIECES_STAGED, pieces):
        post_to_all(call.signal_pad, topic, call.epoch)


@device_function
def release_peers(call: Call, comm_ctas: tl.tensor) -> None:
    """Once no CTA will read their buffers again, the peers may stage their next shards."""
    if _is_last(call, PULLERS_LEFT, comm_ctas):
        post_to_all(call.signal_pad, PULLS_DONE, call.epoch)


@device_function
def release_rows(
    call: Call, first_row: tl.tensor, rows: tl.tensor, segment: tl.tensor, BLOCK_M: tl.constexpr
) -> None:
    """Count a chunk, and its rows in the two row blocks that it may span. The barrier puts all its stores first."""
    block = first_row // BLOCK_M
    in_first = tl.minimum(rows, (block + 1) * BLOCK_M - first_row)
    lanes = tl.arange(0, LANES)
    slots = tl.where(lanes < 2, (block + lanes) * call.segments + segment + ROWS_ARRIVED, CHUNKS_ARRIVED)
    amounts = tl.where(lanes == 0, in_first, tl.where(lanes == 1, rows - in_first, 1))
    tl.debug_barrier()
    tl.atomic_add(call.state + slots, amounts, mask=(lanes < 3) & (amounts > 0), sem="release", scope="gpu")


@device_function
def _segments_arrived(call: Call, block: tl.tensor, rows: tl.tensor) -> tl.tensor:
    lanes = tl.arange(0, LANES)
    slots = tl.where(lanes < call.segments, block * call.segments + lanes + ROWS_ARRIVED, CHUNKS_ARRIVED)
    # A shard that lands here counts by its rows.
    targets = tl.where(lanes < call.segments, rows, pulled_chunks(call) + other_nodes(call) * call.rows_per_rank)
    polled = lanes <= call.segments
    counts = load_acquire(call.state + slots, polled, "gpu")
    return lowest(tl.where(polled & (counts < targets), lanes, call.segments + 1))


@device_function
def acquire_rows(
    call: Call, block: tl.tensor, rows: tl.tensor, segment: tl.tensor, BLOCK_M: tl.constexpr, TMA: tl.constexpr
) -> tl.tensor:
    """Wait for a block's `rows` from peers up to `segment`, and return how many segments are there.

    One more than a row has means that all of A is, and at most `segment` that the abort came first.
    """
    owner = block * BLOCK_M // call.rows_per_rank
    since_ns = now_ns()
    healthy = tl.full((), True, tl.int1)
    arrived = _segments_arrived(call, block, rows)
    while healthy & (arrived <= segment):
        healthy = keep_waiting(call.abort_flag, since_ns, FOR_ROWS, owner, block, _LONGER_WAIT)
        arrived = _segments_arrived(call, block, rows)
    # TMA reads through another proxy, which an acquire alone does not order.
    if TMA:
        fence_proxy_async()
    return arrived


@device_function
def release_part(call: Call, split_tile: tl.tensor) -> None:
    tl.debug_barrier()
    tl.atomic_add(call.state + PARTS_STORED + split_tile, 1, sem="release", scope="gpu")


@device_function
def acquire_parts(call: Call, split_tile: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """Every part has been claimed by now, so each is stored or in the hands of a running CTA."""
    return wait_until(
        call.state + PARTS_STORED + split_tile, parts, call.abort_flag, FOR_TILES, "gpu", _LONGEST_WAIT
    )


@device_function
def wait_for_wave(call: Call, finished: tl.tensor, whole_tiles: tl.tensor) -> None:
    """Count this CTA's `finished` tiles, 0 or 1, and wait for all those that others have begun.

    Tiles that start together stay within reach of each other in L2. No result depends on this wait.
    """
    begun = tl.minimum(tl.atomic_add(call.state + NEXT_TILE, 0, sem="relaxed"), whole_tiles)
    tl.atomic_add(call.state + TILES_DONE, finished, sem="relaxed")
    wait_until(call.state + TILES_DONE, begun, call.abort_flag, FOR_TILES, "gpu", _LONGEST_WAIT)


@device_function
def leave(call: Call, row_blocks: tl.tensor) -> None:
    """The last CTA out readies the state for the next call."""
    if _is_last(call, CTAS_LEFT, tl.num_programs(0)):
        tl.store(call.state + EPOCH, call.epoch)
        counted = tl.arange(0, COUNTED)
        tl.store(call.state + LAUNCHED + counted, tl.load(call.state + COUNTS + counted, volatile=True))
        tl.debug_barrier()
        end = row_blocks * call.segments + ROWS_ARRIVED
        for start in range(TICKETS, loop_bound(end), 1024):
            slots = start + tl.arange(0, 1024)
            tl.store(call.state + slots, 0, mask=slots < end)
