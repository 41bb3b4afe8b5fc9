"""A whole CTA's releases and acquires of the arrival flags, each with the hazard that it prevents."""

import triton.language as tl

from agg.kernels.protocol.call import CHUNKS_OFFERED, Call, keep_waiting_for
from agg.kernels.protocol.emulated_link import EmulatedLink, wait_for_latency
from agg.kernels.protocol.exchange import (
    CELL_COLUMNS,
    CELL_ROWS,
    PEER_FLAGS,
    PIECE_ROWS,
    PIECE_VECTORS,
    cell_flag,
    peer_word,
    piece_flag,
    piece_of,
    sender,
)
from agg.kernels.protocol.instructions import (
    LANES,
    cdiv,
    device_function,
    load_acquire,
    loop_bound,
    lowest,
    now_ns,
    store_release_sys,
)
from agg.kernels.protocol.signals import FOR_PARTIAL, FOR_ROWS

# A CTA's lanes cover the largest tile's cells, 4 down and 8 across, for this many ranks at once.
RANKS_AT_ONCE = tl.constexpr(8)


@device_function
def _is_unset(call: Call, flags: tl.tensor) -> tl.tensor:
    """Only this very epoch counts: a flag that the latest shapes did not use may be of any age."""
    return flags != call.epoch


@device_function
def release_pieces(
    call: Call, peer: tl.tensor, row: tl.tensor, rows: tl.tensor, first_vector: tl.tensor, vectors: tl.tensor,
    row_vectors: tl.tensor,
) -> None:  # fmt: skip
    """Tell `peer` of whole pieces of one shard. The barrier puts all this CTA's stores before the flags."""
    flags = tl.load(peer_word(call.exchange, peer, PEER_FLAGS))
    first, across = piece_of(call.exchange, row), cdiv(vectors, PIECE_VECTORS)
    pieces = cdiv(rows, PIECE_ROWS) * across
    tl.debug_barrier()
    for start in range(0, loop_bound(pieces), LANES):
        piece = start + tl.arange(0, LANES)
        flag = piece_flag(first + piece // across, first_vector // PIECE_VECTORS + piece % across, row_vectors)
        store_release_sys(flags + flag * 4, call.epoch, piece < pieces)


@device_function
def _poll_pieces(
    call: Call, first: tl.tensor, down: tl.tensor, segment: tl.tensor, row_vectors: tl.tensor
) -> tl.tuple:
    """From `segment` on, the first that one of these rows of pieces lacks, or the count of all; and that row."""
    lanes, across, segments = tl.arange(0, LANES), LANES // down, cdiv(row_vectors, PIECE_VECTORS)
    piece, none = lanes // across, segments * LANES
    missing = none
    while (missing == none) & (segment < segments):
        column = segment + lanes % across
        polled = (piece < down) & (column < segments)
        epochs = load_acquire(call.exchange.flags + piece_flag(first + piece, column, row_vectors), polled, "sys")
        missing = lowest(tl.where(polled & _is_unset(call, epochs), column * LANES + piece, none))
        segment += across
    return missing // LANES, first + missing % LANES


@device_function
def acquire_rows(
    call: Call, row: tl.tensor, end_row: tl.tensor, present: tl.tensor, wanted: tl.tensor, row_vectors: tl.tensor
) -> tl.tensor:
    """Until its flag is set, a piece holds an earlier call's rows.

    Of at most LANES rows, the first `present` segments are known to be there. Returns how many are now: fewer than
    `wanted` if the abort came first.
    """
    first, since_ns = piece_of(call.exchange, row), now_ns()
    down = piece_of(call.exchange, end_row - 1) - first + 1
    healthy = tl.full((), True, tl.int1)
    present, late = _poll_pieces(call, first, down, present, row_vectors)
    while healthy & (present < wanted):
        owner = late // cdiv(call.exchange.rows_per_rank, PIECE_ROWS)
        healthy = keep_waiting_for(call, since_ns, FOR_ROWS, owner, row)
        present, late = _poll_pieces(call, first, down, present, row_vectors)
    return present


@device_function
def cell_lanes() -> tl.tuple:
    """Each lane's rank among those at once, and its cell's first row and column within a tile."""
    lanes = tl.arange(0, LANES)
    return lanes // 32, lanes // 8 % 4 * CELL_ROWS, lanes % 8 * CELL_COLUMNS


@device_function
def release_cells(
    call: Call, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor, n: tl.tensor
) -> None:
    """Tell each rank that owns rows of a tile. The barrier puts all this CTA's stores before the flags."""
    exchange, share = call.exchange, call.exchange.rows_per_rank
    ranks, down, across = cell_lanes()
    tl.debug_barrier()
    for first in range(loop_bound(row // share), loop_bound(cdiv(row + rows, share)), RANKS_AT_ONCE):
        owner, top = first + ranks, row + down
        owned = (top + CELL_ROWS > owner * share) & (top < (owner + 1) * share) & (owner < exchange.world)
        signalled = owned & (down < rows) & (across < columns)
        flags = tl.load(peer_word(exchange, owner, PEER_FLAGS), mask=signalled, other=0)
        flag = cell_flag(exchange, sender(exchange, owner), owner, top, column + across, n)
        store_release_sys(flags + flag * 4, call.epoch, signalled)


@device_function
def _first_late_source(
    call: Call, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor, n: tl.tensor
) -> tl.tensor:
    exchange, late = call.exchange, call.exchange.world
    ranks, down, across = cell_lanes()
    for first in range(0, loop_bound(exchange.world), RANKS_AT_ONCE):
        source = first + ranks
        # As the source knows this rank.
        owner = sender(exchange, source)
        its_row = owner * exchange.rows_per_rank + row + tl.minimum(down, rows - 1)
        polled = (source < exchange.world) & (down < rows + CELL_ROWS - 1) & (across < columns)
        flag = cell_flag(exchange, source, owner, its_row, column + across, n)
        epochs = load_acquire(exchange.flags + flag, polled, "sys")
        late = lowest(tl.where(polled & _is_unset(call, epochs), tl.minimum(source, late), late))
    return late


@device_function
def acquire_cells(
    call: Call, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """Until its flag is set, a cell holds an earlier call's sums. `row` counts from this rank's first.

    False if the abort came first.
    """
    since_ns = now_ns()
    healthy = tl.full((), True, tl.int1)
    late = _first_late_source(call, row, rows, column, columns, n)
    while healthy & (late < call.exchange.world):
        healthy = keep_waiting_for(call, since_ns, FOR_PARTIAL, late, row)
        late = _first_late_source(call, row, rows, column, columns, n)
    return healthy


@device_function
def release_offer(call: Call, link: EmulatedLink | None, chunks: tl.tensor) -> None:
    """For a pull. Whoever has copied the last of the shard's `chunks` into the own buffer tells every rank."""
    exchange, peers = call.exchange, tl.arange(0, LANES)
    tl.debug_barrier()
    if tl.atomic_add(exchange.state + CHUNKS_OFFERED, 1, sem="acq_rel", scope="gpu") == chunks - 1:
        tl.store(exchange.state + CHUNKS_OFFERED, 0)
        flags = tl.load(peer_word(exchange, peers, PEER_FLAGS), mask=peers < exchange.world, other=0)
        if wait_for_latency(link, call.abort_flag, exchange.rank):
            store_release_sys(flags + sender(exchange, peers) * 4, call.epoch, peers < exchange.world)


@device_function
def _first_without_offer(call: Call) -> tl.tensor:
    ranks, world = tl.arange(0, LANES), call.exchange.world
    epochs = load_acquire(call.exchange.flags + ranks, ranks < world, "sys")
    return lowest(tl.where(_is_unset(call, epochs), tl.minimum(ranks, world), world))


@device_function
def acquire_offers(call: Call) -> tl.tensor:
    """Until a rank has offered its shard, its buffer holds an earlier one. False if the abort came first."""
    since_ns, late = now_ns(), _first_without_offer(call)
    healthy = tl.full((), True, tl.int1)
    while healthy & (late < call.exchange.world):
        row = late * call.exchange.rows_per_rank
        healthy = keep_waiting_for(call, since_ns, FOR_ROWS, late, row)
        late = _first_without_offer(call)
    return healthy
