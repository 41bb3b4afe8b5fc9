"""The kernels around the driver's copies, which can neither wait with a deadline nor know the epoch."""

import triton
import triton.language as tl

from agg.kernels.portable.push_role import Push, push_shard
from agg.kernels.protocol.arrivals import release_pieces
from agg.kernels.protocol.call import Call, CtaRoles, announce, wait_for_buffer
from agg.kernels.protocol.emulated_link import EmulatedLink, arrival_time, wait_for_time
from agg.kernels.protocol.exchange import (
    COMPUTE_ROLE,
    EPOCH,
    PEER_FLAGS,
    Exchange,
    next_epoch,
    peer_word,
    piece_flag,
    piece_of,
)
from agg.kernels.protocol.instructions import LANES, device_function, loop_bound, now_ns, store_release_sys
from agg.kernels.protocol.signals import AbortFlag, begin_add


@device_function
def _withdraw_flags(exchange: Exchange, flag_count: tl.tensor) -> None:
    """Nothing can stop the queued copies, so a late peer must not trust what this buffer held before them."""
    for peer in range(loop_bound(tl.program_id(0)), loop_bound(exchange.world), loop_bound(tl.num_programs(0))):
        flags = tl.load(peer_word(exchange, peer, PEER_FLAGS))
        for first in range(0, loop_bound(flag_count), LANES):
            flag = first + tl.arange(0, LANES)
            store_release_sys(flags + flag * 4, flag * 0, flag < flag_count)


@triton.jit
def stage_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, roles: CtaRoles, push: Push,
    flag_count: tl.tensor, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """Guards the buffer, and puts the shard and its flags in this rank's own, from where the driver copies both.

    It leaves the epoch to be stored by the GEMM. With no tickets, each CTA tells the peers as the first would.
    """
    epoch = next_epoch(exchange, tl.load(exchange.state + EPOCH))
    call = Call(exchange, abort_flag, None, None, epoch * 0, epoch)
    announce(call, COMPUTE_ROLE)
    healthy = wait_for_buffer(call)
    push_shard(call, roles, push, None, tl.full((), 1, tl.int32), healthy, None, CONST)
    if healthy == 0:
        _withdraw_flags(exchange, flag_count)
    if link is not None:
        # The copies can begin only now.
        tl.atomic_max(link.free_at_ns, now_ns(), sem="relaxed")


@triton.jit
def arrivals_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink, row_vectors: tl.tensor, band_rows: tl.tensor
) -> None:
    """On a rate-limited link the rows are there already. This sets each copy's flags when the link would have."""
    share, stored_ns, booking = exchange.rows_per_rank, now_ns(), begin_add(link.free_at_ns, 0)
    # The GEMM beside this may or may not have stored the epoch yet.
    epoch = tl.load(exchange.flags + piece_flag(piece_of(exchange, exchange.rank * share), 0, row_vectors))
    call = Call(exchange, abort_flag, None, None, tl.program_id(0), epoch)
    carried_bytes, healthy = tl.full((), 0, tl.int64), tl.full((), True, tl.int1)
    for row in range(0, loop_bound(share), loop_bound(band_rows)):
        rows = tl.minimum(band_rows, share - row)
        for step in range(1, loop_bound(exchange.world)):
            peer = (exchange.rank + step) % exchange.world
            carried_bytes += rows.to(tl.int64) * row_vectors * 16
            due_ns = tl.maximum(arrival_time(link, booking, carried_bytes), stored_ns) + link.latency_ns
            healthy = healthy & wait_for_time(due_ns, abort_flag, peer)
            if healthy:
                release_pieces(call, peer, peer * share + row, rows, rows * 0, row_vectors, row_vectors)
