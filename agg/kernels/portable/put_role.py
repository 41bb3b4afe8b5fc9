"""The role that serves the other nodes: it puts this rank's shard to its counterparts there."""

import triton.language as tl

from agg.kernels.portable.block_copy import copy_block
from agg.kernels.portable.push_role import Push
from agg.kernels.protocol.call import NEXT_PUT, ROWS_PUT, Call, claim, end_claims
from agg.kernels.protocol.emulated_link import book_link, signal_time, wait_for_signal_time
from agg.kernels.protocol.instructions import cdiv, device_function
from agg.kernels.protocol.inter_node import (
    announce_to_nodes,
    other_nodes,
    place_of,
    put_slot,
    rows_per_put,
    wait_for_landings,
)
from agg.kernels.protocol.network import SENDER, TARGET, counterpart, finish_puts, put_signalled, route_field
from agg.kernels.protocol.trace_events import PER_PUT, PUTTING, WAITING, record_event


@device_function
def _locate_put(call: Call, push: Push, item: tl.tensor) -> tl.tuple:
    """Its step, its number, its first row in the shard and its rows: none past the last."""
    put_rows = rows_per_put(call, push.row_vectors)
    puts = cdiv(call.exchange.rows_per_rank, put_rows)
    step, row = 1 + item // puts, item % puts * put_rows
    rows = tl.minimum(put_rows, call.exchange.rows_per_rank - row)
    return step, item % puts, row, tl.where(step <= other_nodes(call), rows, 0)


@device_function
def _copy_rows(
    call: Call, push: Push, step: tl.tensor, row: tl.tensor, rows: tl.tensor, CONST: tl.constexpr
) -> tl.tuple:
    """Returns the put's target and source.

    NVSHMEM sends only symmetric memory, so for it the rows go to their place in this rank's buffer. The own copy
    writes the same bytes there, and so need not be waited for. Without NVSHMEM they go straight to the target.
    """
    exchange, place, row_bytes = call.exchange, place_of(call), push.row_vectors.to(tl.int64) * 16
    offset = (route_field(place, step, SENDER) * exchange.rows_per_rank + row) * row_bytes
    buffer_bytes = call.network.buffer_vectors.to(tl.int64) * 16  # type: ignore[union-attr]
    target = route_field(place, step, TARGET) + exchange.buffer * buffer_bytes
    rows_at, own = push.shard.to(tl.int64) + row * row_bytes, exchange.data.to(tl.int64) + offset
    if exchange.emulated is not None:
        rows_at = exchange.emulated.to(tl.int64) + offset
    copy_block(rows_at, own if CONST.nvshmem else target + offset, push.row_vectors, rows, push.row_vectors, CONST)
    return target + offset, own


@device_function
def put_shard(
    call: Call, push: Push, ctas: tl.tensor, healthy: tl.tensor, trace_events: tl.tensor | None, CONST: tl.constexpr
) -> tl.tensor:
    """It waits for no put, so every rank's go out whatever else is resident. False after an abort."""
    if call.ticket == 0:
        announce_to_nodes(call, CONST.nvshmem)
    healthy = healthy & wait_for_landings(call)
    link, row_bytes, rows_put = call.network_link, push.row_vectors.to(tl.int64) * 16, call.ticket * 0
    item = claim(call, NEXT_PUT)
    step, put, row, rows = _locate_put(call, push, item)
    booking = book_link(link, rows * row_bytes)
    while healthy & (rows > 0):
        slot = tl.num_programs(0) + item * PER_PUT
        record_event(trace_events, slot, PUTTING)
        target, source = _copy_rows(call, push, step, row, rows, CONST)
        due_ns, item = signal_time(link, booking, rows * row_bytes), claim(call, NEXT_PUT)
        next_step, next_put, next_row, next_rows = _locate_put(call, push, item)
        booking = book_link(link, next_rows * row_bytes)
        healthy = wait_for_signal_time(link, due_ns, call.abort_flag, counterpart(place_of(call), step))
        if healthy:
            put_signalled(
                place_of(call), step, target, source, rows * row_bytes, put_slot(call, put), call.epoch,
                CONST.nvshmem,
            )  # fmt: skip
            rows_put += rows
        record_event(trace_events, slot + 1, WAITING)
        step, put, row, rows = next_step, next_put, next_row, next_rows
    finish_puts(CONST.nvshmem)
    tl.store(call.exchange.state + ROWS_PUT + tl.program_id(0), rows_put)
    puts = cdiv(call.exchange.rows_per_rank, rows_per_put(call, push.row_vectors))
    end_claims(call, NEXT_PUT, item, other_nodes(call) * puts, ctas)
    return healthy
