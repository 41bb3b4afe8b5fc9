"""The role that serves the other nodes: it puts this rank's shard to them, and takes in its counterparts'."""

import triton.language as tl

from agg.kernels.portable.gather_role import Route
from agg.kernels.protocol.call import NEXT_PUT, ROWS_PUT, SHARD_READY, Call, claim, count, wait_for_shard
from agg.kernels.protocol.instructions import cdiv, device_function
from agg.kernels.protocol.inter_node import (
    offer_landing,
    place_of,
    release_landed,
    rows_per_put,
    wait_for_landing,
    wait_for_put,
)
from agg.kernels.protocol.network import counterpart, send_rows
from agg.kernels.protocol.trace_events import PER_PIECE, PER_PUT, PUTTING, WAITING, record_event


@device_function
def exchange_shards(
    call: Call, route: Route, healthy: tl.tensor, trace_events: tl.tensor | None, CONST: tl.constexpr
) -> tl.tensor:
    """Each item sends one put and then receives its twin. False after an abort.

    All ranks take the items in one order, and an item waits only for the sending half of its own number.
    """
    place = place_of(call)
    steps, put_rows = call.world // place.local_world - 1, rows_per_put(call, route.row_vectors)
    puts = cdiv(call.rows_per_rank, put_rows)
    open_step = tl.full((), 0, tl.int32)
    item = claim(call, NEXT_PUT)
    while healthy & (item < steps):
        offer_landing(call, item + 1, CONST.nvshmem)
        item = claim(call, NEXT_PUT)
    while healthy & (item < steps * (1 + puts)):
        step, put = 1 + (item - steps) // puts, (item - steps) % puts
        row = put * put_rows
        rows = tl.minimum(put_rows, call.rows_per_rank - row)
        slot = tl.num_programs(0) * (1 + PER_PIECE) + (item - steps) * PER_PUT
        if step != open_step:
            record_event(trace_events, slot, WAITING)
            open_step = step
            healthy = wait_for_shard(call, SHARD_READY, call.rank, row) & wait_for_landing(call, step)
        if healthy:
            record_event(trace_events, slot + 1, PUTTING)
            healthy = send_rows(
                place, call.network_link, step, put, call.epoch, call.abort_flag,
                call.rows_per_rank, row, rows, route.row_vectors, CONST,
            )  # fmt: skip
            count(call, ROWS_PUT, rows)
        if healthy:
            record_event(trace_events, slot + 2, WAITING)
            healthy = wait_for_put(call, counterpart(place, step), put)
        if healthy:
            release_landed(call, counterpart(place, step), put, row, rows, CONST.block_m)
            item = claim(call, NEXT_PUT)
    return healthy
