"""A dispatch's communication role: push each token once to every peer that holds one of its experts.

A peer's tokens go in the order of the first expert that they chose there, which is the order of its tiles.
"""

import triton.language as tl

from agg.kernels.portable.block_copy import STEP_BYTES, STEP_ROWS, copy_elements
from agg.kernels.portable.moe.signals import NEXT_SEND, SORTED, acquire_work, begin_claim, release_tokens
from agg.kernels.portable.moe.tables import Tables, Tokens, first_to_send, token_address
from agg.kernels.protocol.call import Call
from agg.kernels.protocol.emulated_link import EmulatedLink, book_link, signal_time, wait_for_signal_time
from agg.kernels.protocol.exchange import PEER_DATA, peer_word, sender
from agg.kernels.protocol.instructions import LANES, cdiv, device_function, loop_bound, lowest
from agg.kernels.protocol.signals import finish_add
from agg.kernels.protocol.trace_events import COPYING, RATE_LIMITED, record_event

PER_SEND = tl.constexpr(2)  # trace events


@device_function
def _as_words(addresses: tl.tensor) -> tl.tensor:
    return tl.multiple_of(addresses.to(tl.pointer_type(tl.int32)), 16)


@device_function
def _copy_tokens(
    tables: Tables, source: tl.tensor, target: tl.tensor, listed: tl.tensor, count: tl.tensor, CONST: tl.constexpr
) -> None:
    """A token has the same row in both matrices."""
    for first in range(0, loop_bound(count), STEP_ROWS):
        places = first + tl.arange(0, STEP_ROWS)
        indices = tl.load(listed + places, mask=places < count, other=0, cache_modifier=".cg")
        reads, writes = token_address(tables, source, indices), token_address(tables, target, indices)
        rows, columns = tl.minimum(STEP_ROWS, count - first), tables.hidden_vectors * 4
        copy_elements(_as_words(reads), _as_words(writes), 0, rows, columns, STEP_BYTES // 4, CONST.copy_stages)


@device_function
def _send_chunk(
    call: Call, tables: Tables, x: tl.tensor, link: EmulatedLink | None, peer: tl.tensor, first: tl.tensor,
    count: tl.tensor, trace_events: tl.tensor | None, slot: tl.tensor, CONST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`count` tokens of `x`, from the `first` in the peer's list. False if the abort came first."""
    exchange, lanes = call.exchange, tl.arange(0, LANES)
    listed, first_slot = (
        first_to_send(exchange, tables, peer) + first,
        sender(exchange, peer) * exchange.rows_per_rank,
    )
    size_bytes = count.to(tl.int64) * tables.hidden_vectors * 16
    record_event(trace_events, slot, COPYING)
    booking = book_link(link, size_bytes)
    slots = first_slot + tl.load(listed + lanes, mask=lanes < count, other=0, cache_modifier=".cg")
    target = token_address(tables, tl.load(peer_word(exchange, peer, PEER_DATA)), first_slot)
    _copy_tokens(tables, x, target, listed, count, CONST)
    if link is not None:
        record_event(trace_events, slot + 1, RATE_LIMITED)
    healthy = wait_for_signal_time(link, signal_time(link, booking, size_bytes), call.abort_flag, peer)
    if healthy:
        release_tokens(call, peer, slots, lanes < count)
    return healthy


@device_function
def send_tokens(
    call: Call, tables: Tables, own: Tokens, emulated: Tokens | None, link: EmulatedLink | None,
    chunk_rows: tl.tensor, trace_events: tl.tensor | None, first_slot: tl.tensor, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """Only after `wait_for_buffer`. The peers get a chunk each in rotation, so that all can start."""
    exchange, peers = call.exchange, tl.arange(0, LANES)
    first_claim = begin_claim(tables, NEXT_SEND)
    healthy = acquire_work(call, tables, SORTED, exchange.world * tables.experts)
    others = (peers < exchange.world) & (peers != exchange.rank)
    most = -lowest(-tl.load(tables.to_send + peers, mask=others, other=0, cache_modifier=".cg"))
    chunk = finish_add(first_claim)
    while healthy & (chunk < cdiv(most, chunk_rows) * (exchange.world - 1)):
        peer = (exchange.rank + 1 + chunk % (exchange.world - 1)) % exchange.world
        first = chunk // (exchange.world - 1) * chunk_rows
        count = tl.minimum(chunk_rows, tl.load(tables.to_send + peer, cache_modifier=".cg") - first)
        if count > 0:
            x = own.x if emulated is None else token_address(tables, emulated.x, peer * emulated.per_rank)
            slot = first_slot + chunk * PER_SEND
            healthy = _send_chunk(call, tables, x, link, peer, first, count, trace_events, slot, CONST)
        chunk = finish_add(begin_claim(tables, NEXT_SEND))
