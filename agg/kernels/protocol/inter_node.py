"""The ordering steps of an inter-node call, each with the hazard that it prevents."""

import triton.language as tl

from agg.config import chunks
from agg.kernels.protocol.call import Call, node_size
from agg.kernels.protocol.exchange import Exchange
from agg.kernels.protocol.instructions import cdiv, device_function
from agg.kernels.protocol.network import MAX_PUTS, STARTED, Place, counterpart, send_signal, wait_for_signals
from agg.kernels.protocol.signals import FOR_LANDING, FOR_PUT

_FEWEST_PUT_VECTORS = tl.constexpr(chunks.FEWEST_PUT_BYTES // 16)
# How many calls ahead a signal may be.
_THIS_CALL = tl.constexpr(0)
_ANY_LATER = tl.constexpr(2**31 - 1)


@device_function
def place_of(call: Call) -> Place:
    table = call.network.table  # type: ignore[union-attr]
    return Place(table, call.exchange.rank, call.exchange.world, node_size(call))


@device_function
def other_nodes(call: Call) -> tl.tensor:
    others = tl.full((), 0, tl.int32)
    if call.network is not None:
        others = call.exchange.world // call.network.local_world - 1
    return others


@device_function
def rows_per_put(call: Call, row_vectors: tl.tensor) -> tl.tensor:
    """From the shape alone, since sender and receiver must agree and their options need not."""
    return tl.maximum(cdiv(call.exchange.rows_per_rank, MAX_PUTS), cdiv(_FEWEST_PUT_VECTORS, row_vectors))


@device_function
def put_slot(call: Call, put: tl.tensor) -> tl.tensor:
    """Puts may land in any order, even those of two calls, so each has a signal of its own in each buffer."""
    return call.exchange.buffer * MAX_PUTS + put


@device_function
def announce_to_nodes(call: Call, NVSHMEM: tl.constexpr) -> None:
    """Tell the counterparts that this rank's earlier calls are over."""
    step = tl.full((), 1, tl.int32)
    while step <= other_nodes(call):
        send_signal(place_of(call), step, tl.full((), STARTED, tl.int32), call.epoch, NVSHMEM)
        step += 1


@device_function
def wait_for_landings(call: Call) -> tl.tensor:
    """The buffer's guard, between nodes: until it has begun epoch − 1, a receiver may be reading these rows."""
    place, slot, step = place_of(call), tl.full((), STARTED, tl.int32), tl.full((), 1, tl.int32)
    healthy = tl.full((), True, tl.int1)
    while healthy & (step <= other_nodes(call)):
        receiver = counterpart(place, -step)
        healthy = wait_for_signals(
            place, receiver, slot, slot, call.epoch - 1, _ANY_LATER, call.abort_flag, FOR_LANDING
        )
        step += 1
    return healthy


@device_function
def wait_for_puts(
    call: Call, step: tl.tensor, row: tl.tensor, rows: tl.tensor, row_vectors: tl.tensor
) -> tl.tensor:
    """A counterpart's rows can be pushed on only once all the puts that carry them have landed."""
    place, put_rows = place_of(call), rows_per_put(call, row_vectors)
    first, last = put_slot(call, row // put_rows), put_slot(call, (row + rows - 1) // put_rows)
    return wait_for_signals(
        place, counterpart(place, step), first, last, call.epoch, _THIS_CALL, call.abort_flag, FOR_PUT
    )


@device_function
def arriving_block(exchange: Exchange, size: tl.tensor, turn: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The `turn`th row block to arrive: node after node of `size` ranks, each from this rank's counterpart on."""
    rank, share = exchange.rank, exchange.rows_per_rank
    node_rows, blocks = size * share, cdiv(exchange.world * share, BLOCK_M)
    block = (cdiv(rank // size * node_rows, BLOCK_M) + turn) % blocks
    node_row = block * BLOCK_M // node_rows * node_rows
    first, start = cdiv(node_row, BLOCK_M), cdiv(node_row + rank % size * share, BLOCK_M)
    return first + (block - first + start - first) % (cdiv(node_row + node_rows, BLOCK_M) - first)
