"""The ordering steps of an inter-node call, each with the hazard that it prevents."""

import triton.language as tl

from agg.config import chunks
from agg.kernels.protocol.call import CHUNKS_ARRIVED, ROWS_ARRIVED, Call
from agg.kernels.protocol.instructions import LANES, cdiv, device_function, loop_bound
from agg.kernels.protocol.network import (
    LANDING_FREE,
    MAX_PUTS,
    Place,
    counterpart,
    relay_signal,
    send_signal,
    wait_for_signals,
)
from agg.kernels.protocol.signals import FOR_FORWARD, FOR_LANDING, FOR_PUT

_FEWEST_PUT_VECTORS = tl.constexpr(chunks.FEWEST_PUT_BYTES // 16)
# In timeouts: longer than the neighbour's own wait for the same put.
_FORWARD_WAIT = tl.constexpr(2)


@device_function
def place_of(call: Call) -> Place:
    return Place(call.network, call.rank, call.world, call.signal_pad.world)


@device_function
def rows_per_put(call: Call, row_vectors: tl.tensor) -> tl.tensor:
    """From the shape alone, since sender and receiver must agree and their options need not."""
    return tl.maximum(cdiv(call.rows_per_rank, MAX_PUTS), cdiv(_FEWEST_PUT_VECTORS, row_vectors))


@device_function
def offer_landing(call: Call, step: tl.tensor, NVSHMEM: tl.constexpr) -> None:
    """Only after `wait_for_readers`: this rank's previous call is over, and so are its neighbours' pulls."""
    send_signal(place_of(call), step, tl.full((), LANDING_FREE, tl.int32), call.epoch, NVSHMEM)


@device_function
def wait_for_landing(call: Call, step: tl.tensor) -> tl.tensor:
    """Until it has offered them, the receiver or its neighbours may be reading the rows that a put would fill."""
    place, slot = place_of(call), tl.full((), LANDING_FREE, tl.int32)
    return (
        wait_for_signals(place, counterpart(place, -step), slot, slot, call.epoch, call.abort_flag, FOR_LANDING, 1)
        > slot
    )


@device_function
def wait_for_put(call: Call, sender: tl.tensor, put: tl.tensor) -> tl.tensor:
    """Puts may land in any order, so each has a signal of its own."""
    return wait_for_signals(place_of(call), sender, put, put, call.epoch, call.abort_flag, FOR_PUT, 1) > put


@device_function
def release_landed(
    call: Call, owner: tl.tensor, put: tl.tensor, row: tl.tensor, rows: tl.tensor, BLOCK_M: tl.constexpr
) -> None:
    """Hand a put's rows to the neighbours and, unless BLOCK_M is 0, with all their segments to the own tiles."""
    relay_signal(place_of(call), owner, put, call.epoch)
    if BLOCK_M:
        first = owner * call.rows_per_rank + row
        lanes = tl.arange(0, LANES)
        for block in range(loop_bound(first // BLOCK_M), loop_bound(cdiv(first + rows, BLOCK_M))):
            inside = tl.minimum(first + rows, (block + 1) * BLOCK_M) - tl.maximum(first, block * BLOCK_M)
            slots = tl.where(lanes < call.segments, block * call.segments + lanes + ROWS_ARRIVED, CHUNKS_ARRIVED)
            tl.atomic_add(call.state + slots, inside, mask=lanes <= call.segments, sem="release", scope="gpu")


@device_function
def wait_for_forward(call: Call, owner: tl.tensor, end_row: tl.tensor, row_vectors: tl.tensor) -> tl.tensor:
    """A neighbour holds another node's rows only once their puts have landed there.

    Returns how many of the shard's first rows have: fewer than `end_row` if the abort came first.
    """
    put_rows = rows_per_put(call, row_vectors)
    last = (end_row - 1) // put_rows
    landed = wait_for_signals(
        place_of(call), owner, last * 0, last, call.epoch, call.abort_flag, FOR_FORWARD, _FORWARD_WAIT
    )
    return tl.minimum(landed, cdiv(call.rows_per_rank, put_rows)) * put_rows


@device_function
def pulled_owner(call: Call, step: tl.tensor) -> tl.tensor:
    """Whose shard the `step`th pull is: node after node from the own one, and in each from the next local index."""
    size = call.signal_pad.world
    node, index = call.rank // size + step // (size - 1), call.rank + 1 + step % (size - 1)
    return node * size % call.world + index % size


@device_function
def arriving_block(call: Call, turn: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The row block that is `turn`th to arrive. A node's blocks go round from its counterpart's, as pulls do."""
    size = call.signal_pad.world
    node_rows, blocks = size * call.rows_per_rank, cdiv(call.world * call.rows_per_rank, BLOCK_M)
    block = (cdiv(call.rank // size * node_rows, BLOCK_M) + turn) % blocks
    node_row = block * BLOCK_M // node_rows * node_rows
    first, start = cdiv(node_row, BLOCK_M), cdiv(node_row + call.rank % size * call.rows_per_rank, BLOCK_M)
    return first + (block - first + start - first) % (cdiv(node_row + node_rows, BLOCK_M) - first)
