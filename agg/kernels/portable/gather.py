"""The gather: the roles that send a shard, and the kernels that do nothing else."""

from typing import NamedTuple

import triton
import triton.language as tl

from agg.kernels.portable.block_copy import STEP_BYTES, STEP_ROWS, copy_block, copy_elements
from agg.kernels.portable.push_role import Push, push_shard
from agg.kernels.portable.put_role import put_shard
from agg.kernels.protocol.arrivals import acquire_offers, acquire_rows, release_offer
from agg.kernels.protocol.call import (
    NEXT_OWN_CHUNK,
    Call,
    CtaRoles,
    Network,
    announce,
    claim,
    end_claims,
    enter,
    wait_for_buffer,
)
from agg.kernels.protocol.emulated_link import EmulatedLink, book_link, wait_for_latency, wait_for_link
from agg.kernels.protocol.exchange import (
    COMPUTE_ROLE,
    INTER_ROLE,
    INTRA_ROLE,
    NEXT_CHUNK,
    PEER_DATA,
    PIECE_VECTORS,
    Exchange,
    peer_word,
)
from agg.kernels.protocol.instructions import LANES, cdiv, device_function, sum_of
from agg.kernels.protocol.signals import AbortFlag


class Selection(NamedTuple):
    """Columns are counted in grains of `CONST.grain` elements."""

    index: tl.tensor
    out: tl.tensor
    rows: tl.tensor
    first_grain: tl.tensor
    grains: tl.tensor


@device_function
def send_shard(
    call: Call, roles: CtaRoles, push: Push, link: EmulatedLink | None, own_first: tl.tensor,
    trace_events: tl.tensor | None, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """The first tickets send, to other nodes before this one: producers run before anything waits for them."""
    role = tl.where(call.ticket < roles.comm_ctas, INTRA_ROLE, COMPUTE_ROLE)
    announce(call, tl.where(call.ticket < roles.inter_ctas, INTER_ROLE, role))
    if call.ticket < roles.copy_ctas:
        healthy = wait_for_buffer(call)
        if call.network is not None:
            if call.ticket < roles.inter_ctas:
                healthy = put_shard(call, push, roles.inter_ctas, healthy, trace_events, CONST)
        push_shard(call, roles, push, link, own_first, healthy, trace_events, CONST)


@triton.jit
def all_gather_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, network: Network | None,
    network_link: EmulatedLink | None, roles: CtaRoles, push: Push, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """Half the CTAs begin with the own copy, so that it overlaps the link. The call ends when all of A is here."""
    ticket, epoch = enter(exchange)
    call = Call(exchange, abort_flag, network, network_link, ticket, epoch)
    send_shard(call, roles, push, link, ticket % 2, None, CONST)
    m, segments = exchange.world * exchange.rows_per_rank, cdiv(push.row_vectors, PIECE_VECTORS)
    row = tl.program_id(0) * LANES
    while row < m:
        acquire_rows(call, row, tl.minimum(row + LANES, m), row * 0, segments, push.row_vectors)
        row += tl.num_programs(0) * LANES


@device_function
def _offer_shard(call: Call, push: Push, link: EmulatedLink | None, CONST: tl.constexpr) -> None:
    """Copy the shard into this rank's buffer, where the peers can reach it."""
    exchange, cut, row_bytes = call.exchange, push.own_cut, push.row_vectors.to(tl.int64) * 16
    own_rows = exchange.data.to(tl.int64) + exchange.rank * exchange.rows_per_rank * row_bytes
    across, healthy = cdiv(push.row_vectors, cut.vectors), wait_for_buffer(call)
    chunk = claim(call, NEXT_OWN_CHUNK)
    while healthy & (chunk < cut.count):
        row, first_vector = chunk // across * cut.rows, chunk % across * cut.vectors
        rows = tl.minimum(cut.rows, exchange.rows_per_rank - row)
        offset, vectors = (
            row * row_bytes + first_vector * 16,
            tl.minimum(cut.vectors, push.row_vectors - first_vector),
        )
        copy_block(push.shard.to(tl.int64) + offset, own_rows + offset, push.row_vectors, rows, vectors, CONST)
        release_offer(call, link, cut.count)
        chunk = claim(call, NEXT_OWN_CHUNK)
    end_claims(call, NEXT_OWN_CHUNK, chunk, cut.count, tl.num_programs(0))


@device_function
def _pull_rows(call: Call, push: Push, link: EmulatedLink | None, chosen: Selection, CONST: tl.constexpr) -> None:
    """Tiles of STEP_ROWS rows. Each rank starts at its own share of them, so that they begin at different peers."""
    exchange, tiles, columns = call.exchange, cdiv(chosen.rows, STEP_ROWS), chosen.grains * CONST.grain
    healthy = acquire_offers(call)
    tile = claim(call, NEXT_CHUNK)
    while healthy & (tile < tiles):
        first_row = (tile + tiles // exchange.world * exchange.rank) % tiles * STEP_ROWS
        rows = first_row + tl.arange(0, STEP_ROWS)
        wanted = tl.load(chosen.index + rows, mask=rows < chosen.rows, other=exchange.rank * exchange.rows_per_rank)
        owners = wanted // exchange.rows_per_rank
        size_bytes = sum_of((owners != exchange.rank).to(tl.int64)) * columns * 2
        booking = book_link(link, size_bytes)
        buffers = tl.load(peer_word(exchange, owners, PEER_DATA))
        if exchange.emulated is not None:
            buffers = tl.where(owners == exchange.rank, buffers, exchange.emulated.to(tl.int64))
        starts = buffers + wanted.to(tl.int64) * push.row_vectors * 16
        reads = tl.multiple_of(starts.to(tl.pointer_type(tl.int16)), 16) + chosen.first_grain * CONST.grain
        height = tl.minimum(STEP_ROWS, chosen.rows - first_row)
        writes = chosen.out + rows.to(tl.int64) * columns
        copy_elements(reads, writes, 0, height, columns, STEP_BYTES // 2, CONST.copy_stages)
        healthy = wait_for_link(link, booking, size_bytes, call.abort_flag, tl.max(owners))
        tile = claim(call, NEXT_CHUNK)
    end_claims(call, NEXT_CHUNK, tile, tiles, tl.num_programs(0))
    wait_for_latency(link, call.abort_flag, exchange.rank)


@triton.jit
def gather_rows_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, push: Push, chosen: Selection,
    CONST: tl.constexpr,
) -> None:  # fmt: skip
    """Only a reader knows what it has chosen, so this one pulls. The guard on the buffer serves a pull as well."""
    ticket, epoch = enter(exchange)
    call = Call(exchange, abort_flag, None, None, ticket, epoch)
    announce(call, INTRA_ROLE)
    _offer_shard(call, push, link, CONST)
    _pull_rows(call, push, link, chosen, CONST)
