"""A dispatch's communication role, for any warp: push each token once to every peer that has an expert for it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from agg.kernels.portable.moe.signals import NEXT_SEND
from agg.kernels.portable.moe.tables import Tables, Tokens, first_to_send, token_address
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import PEER_DATA, PEER_FLAGS, Exchange, peer_word, sender
from agg.kernels.protocol.signals import AbortFlag
from agg.kernels.sm90.instructions import fence_release, from_first_lane, from_lane_wide, lane, store_word, warp_min
from agg.kernels.sm90.moe.signals import begin_add, join_call
from agg.kernels.sm90.signals import book_link, wait_for_link
from agg.kernels.sm90.vectors import load_vectors, store_vectors


@gluon.jit
def copy_token(tables: Tables, source: gl.tensor, distance: gl.tensor, VECTORS: gl.constexpr) -> None:
    for first in range(0, tables.hidden_vectors, 32 * VECTORS):
        start, left = source + (first + lane()) * 16, tables.hidden_vectors - first - lane()
        places: gl.tuple = ()
        for index in gl.static_range(VECTORS):
            places += ((start + index * 32 * 16, left > index * 32),)
        store_vectors(places, load_vectors(places), distance)


@gluon.jit
def _longest_list(exchange: Exchange, tables: Tables) -> gl.tensor:
    most = gl.to_tensor(0)
    for first in gl.static_range(0, 64, 32):
        peer = first + lane()
        most = gl.maximum(
            most, gl.load(tables.to_send + peer, (peer < exchange.world) & (peer != exchange.rank), 0)
        )
    return -warp_min(-most)


@gluon.jit
def send_tokens(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, tables: Tables, x: gl.tensor,
    emulated: Tokens | None, chunk_rows: gl.tensor, VECTORS: gl.constexpr,
) -> None:  # fmt: skip
    """The peers get a chunk each in rotation, so that all can start. Each of its tokens has a lane."""
    pending, peers = begin_add(tables, NEXT_SEND), exchange.world - 1
    chunks = gl.cdiv(_longest_list(exchange, tables), chunk_rows) * peers
    epoch, healthy = join_call(exchange, abort_flag)
    chunk = from_first_lane(pending)
    while healthy & (chunk < chunks):
        peer, first = (exchange.rank + 1 + chunk % peers) % exchange.world, chunk // peers * chunk_rows
        count = gl.minimum(chunk_rows, gl.load(tables.to_send + peer) - first)
        index = gl.load(first_to_send(exchange, tables, peer) + first + lane(), lane() < count, 0)
        first_slot = sender(exchange, peer) * exchange.rows_per_rank
        source = x.to(gl.int64) if emulated is None else token_address(tables, emulated.x, peer * emulated.per_rank)
        distance = token_address(tables, gl.load(peer_word(exchange, peer, PEER_DATA)), first_slot) - source
        for token in range(count):
            copy_token(tables, from_lane_wide(token_address(tables, source, index), token), distance, VECTORS)
        pending = begin_add(tables, NEXT_SEND)
        if count > 0:
            flag = gl.load(peer_word(exchange, peer, PEER_FLAGS)) + 4 * (first_slot + index)
            booking = book_link(exchange, link, count * tables.hidden_vectors * 16)
            fence_release()
            healthy = wait_for_link(link, booking, abort_flag, peer)
            store_word(flag, epoch, healthy & (lane() < count))
        chunk = from_first_lane(pending)
