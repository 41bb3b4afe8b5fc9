"""The steps that an all-reduce adds to the protocol, each with the hazard that it prevents."""

import triton.language as tl

from agg.config.names import MAX_WORLD
from agg.kernels.protocol.all_reduce import second_epoch
from agg.kernels.protocol.arrivals import RANKS_AT_ONCE, cell_lanes
from agg.kernels.protocol.call import Call, keep_waiting_for
from agg.kernels.protocol.exchange import (
    CELL_COLUMNS,
    PEER_FLAGS,
    PIECE_ROWS,
    TICKETS,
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
from agg.kernels.protocol.signals import FOR_PARTIAL

# A CTA's lanes cover this many pieces for each rank of the largest world.
_MOST_PIECES = tl.constexpr(LANES.value // MAX_WORLD)


@device_function
def take_next_epoch(call: Call) -> tl.tensor:
    """For a second shot, through the other buffer. It is this epoch that the peers are told of.

    That lets them push their next call into the first buffer, but they finish this one only with all the sums
    that this rank has read from there.
    """
    epoch = second_epoch(call.epoch)
    if call.ticket == tl.num_programs(0) - 1:
        tl.store((call.exchange.state + TICKETS).to(tl.pointer_type(tl.int64)), epoch.to(tl.int64) << 32)
    return epoch


@device_function
def broadcast_pieces(
    call: Call, row: tl.tensor, rows: tl.tensor, segment: tl.tensor, row_vectors: tl.tensor
) -> None:
    """Tell every rank of pieces of this rank's shard. The barrier puts all this CTA's stores before the flags."""
    exchange, lanes = call.exchange, tl.arange(0, LANES)
    peers, down = lanes // _MOST_PIECES, lanes % _MOST_PIECES * PIECE_ROWS
    signalled = (peers < exchange.world) & (down < rows)
    flags = tl.load(peer_word(exchange, peers, PEER_FLAGS), mask=signalled, other=0)
    piece = piece_of(exchange, sender(exchange, peers) * exchange.rows_per_rank + row + down)
    tl.debug_barrier()
    store_release_sys(flags + piece_flag(piece, segment, row_vectors) * 4, call.epoch, signalled)


@device_function
def broadcast_cells(
    call: Call, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor, n: tl.tensor
) -> None:
    """Tell every rank of a tile. The barrier puts all this CTA's stores before the flags."""
    exchange = call.exchange
    ranks, down, across = cell_lanes()
    tl.debug_barrier()
    for first in range(0, loop_bound(exchange.world), RANKS_AT_ONCE):
        peers = first + ranks
        signalled = (peers < exchange.world) & (down < rows) & (across < columns)
        flags = tl.load(peer_word(exchange, peers, PEER_FLAGS), mask=signalled, other=0)
        flag = cell_flag(exchange, sender(exchange, peers), 0, row + down, column + across, n)
        store_release_sys(flags + flag * 4, call.epoch, signalled)


@device_function
def _first_without_row(call: Call, row: tl.tensor, n: tl.tensor) -> tl.tensor:
    exchange, across = call.exchange, cdiv(n, CELL_COLUMNS)
    late = tl.full((LANES,), 0, tl.int32) + exchange.world
    for first in range(0, loop_bound(exchange.world * across), LANES):
        cells = first + tl.arange(0, LANES)
        sources, polled = cells // across, cells < exchange.world * across
        flag = cell_flag(exchange, sources, 0, row, cells % across * CELL_COLUMNS, n)
        epochs = load_acquire(exchange.flags + flag, polled, "sys")
        late = tl.where(polled & (epochs != call.epoch), tl.minimum(sources, late), late)
    return lowest(late)


@device_function
def acquire_row_of_cells(call: Call, row: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Until its flag is set, a cell holds an earlier call's sums. False if the abort came first."""
    since_ns, late = now_ns(), _first_without_row(call, row, n)
    healthy = tl.full((), True, tl.int1)
    while healthy & (late < call.exchange.world):
        healthy = keep_waiting_for(call, since_ns, FOR_PARTIAL, late, row)
        late = _first_without_row(call, row, n)
    return healthy
