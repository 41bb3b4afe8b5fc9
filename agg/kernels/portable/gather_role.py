"""The roles that produce the gathered A: staging this rank's shard, and pulling the peers' shards."""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.portable.block_copy import STEP_BYTES, copy_block
from agg.kernels.portable.fp8 import Scales, pull_scales, stage_scales
from agg.kernels.protocol.call import (
    HEAD_READY,
    NEXT_CHUNK,
    NEXT_PIECE,
    SHARD_READY,
    Call,
    begin_claim,
    claim,
    first_chunk_event,
    local_index,
    pulled_chunks,
    release_peers,
    release_rows,
    release_staged,
    wait_for_readers,
    wait_for_shard,
)
from agg.kernels.protocol.emulated_link import EmulatedLink, book_link, wait_for_link
from agg.kernels.protocol.instructions import LANES, cdiv, device_function, loop_bound
from agg.kernels.protocol.inter_node import pulled_owner, wait_for_forward
from agg.kernels.protocol.signals import finish_add
from agg.kernels.protocol.tile_order import swizzle
from agg.kernels.protocol.trace_events import (
    COPYING,
    PER_CHUNK,
    PER_PIECE,
    RATE_LIMITED,
    STAGING,
    WAITING,
    record_event,
)


class Route(NamedTuple):
    """Where rows come from and go to. Widths are in 16-byte vectors."""

    shard: tl.tensor
    gathered: tl.tensor
    sources: tl.tensor  # per rank of this node, the address of its gathered buffer
    row_vectors: tl.tensor
    piece_rows: tl.tensor  # staged at a time
    segment_vectors: tl.tensor
    chunk_rows: tl.tensor
    group_chunks: tl.tensor  # chunks down one segment before the next segment starts
    scales: Scales | None


@device_function
def _head_vectors(route: Route) -> tl.tensor:
    """A quarter of a row, in whole steps. The peers pull it while the rest is staged, so the link starts sooner."""
    return route.row_vectors // (STEP_BYTES // 4) * (STEP_BYTES // 16)


@device_function
def stage_shard(
    call: Call, route: Route, pulls: tl.tensor, trace_events: tl.tensor | None, CONST: tl.constexpr
) -> tl.tensor:
    """Copy the shard into its rows of the gathered buffer, where the peers can reach it. False after an abort.

    A CTA that `pulls` next claims a moment later than the others, and so stages only what they leave.
    """
    row_bytes = route.row_vectors.to(tl.int64) * 16
    head_vectors = _head_vectors(route)
    pieces = cdiv(call.rows_per_rank, route.piece_rows)
    next_claim = tl.full((LANES,), 0, tl.int32)
    if pulls == 0:
        next_claim = begin_claim(call, NEXT_PIECE)
    healthy = wait_for_readers(call)
    if pulls:
        next_claim = begin_claim(call, NEXT_PIECE)
    piece = finish_add(next_claim)
    while healthy & (piece < pieces):
        slot = tl.num_programs(0) + piece * PER_PIECE
        record_event(trace_events, slot, STAGING)
        row = piece * route.piece_rows
        rows = tl.minimum(route.piece_rows, call.rows_per_rank - row)
        if route.scales is not None:
            stage_scales(call, route.scales, row, rows)
        for topic in range(loop_bound(tl.where(head_vectors > 0, HEAD_READY, SHARD_READY)), SHARD_READY + 1):
            first = tl.where(topic == HEAD_READY, 0, head_vectors)
            vectors = tl.where(topic == HEAD_READY, head_vectors, route.row_vectors - head_vectors)
            offset = row * row_bytes + first.to(tl.int64) * 16
            target = route.gathered.to(tl.int64) + call.rank * call.rows_per_rank * row_bytes + offset
            copy_block(route.shard.to(tl.int64) + offset, target, route.row_vectors, rows, vectors, CONST)
            release_staged(call, topic, pieces)
        piece = claim(call, NEXT_PIECE)
        record_event(trace_events, slot + 1, WAITING)
    return healthy


@device_function
def pull_chunks(
    call: Call,
    route: Route,
    link: EmulatedLink | None,
    healthy: tl.tensor,
    comm_ctas: tl.tensor,
    trace_events: tl.tensor | None,
    CONST: tl.constexpr,
) -> None:
    """Step s pulls from rank + s, so no peer serves two ranks at once."""
    source, source_rank, source_topic = tl.full((), 0, tl.int64), call.rank, tl.full((), 0, tl.int32)
    present_rows = call.rows_per_rank
    chunk = claim(call, NEXT_CHUNK)
    while healthy & (chunk < pulled_chunks(call)):
        if call.network is None:
            owner = (call.rank + 1 + chunk // call.chunks_per_shard) % call.world
        else:
            owner = pulled_owner(call, chunk // call.chunks_per_shard)
        down = call.chunks_per_shard // call.segments
        row_chunk, segment = swizzle(chunk % call.chunks_per_shard, down, call.segments, route.group_chunks)
        first_row = owner * call.rows_per_rank + row_chunk * route.chunk_rows
        rows = tl.minimum(route.chunk_rows, call.rows_per_rank - row_chunk * route.chunk_rows)
        vectors = tl.minimum(route.segment_vectors, route.row_vectors - segment * route.segment_vectors)
        slot = first_chunk_event(call) + chunk * PER_CHUNK
        in_first_head = (chunk < call.chunks_per_shard) & (
            (segment + 1) * route.segment_vectors <= _head_vectors(route)
        )
        topic = tl.where(in_first_head, HEAD_READY, SHARD_READY)
        if (owner != source_rank) | (topic > source_topic):
            record_event(trace_events, slot, WAITING)
            source, source_rank, source_topic = tl.load(route.sources + local_index(call, owner)), owner, topic
            healthy = wait_for_shard(call, topic, owner, first_row)
            present_rows = tl.where(
                owner // call.signal_pad.world == call.rank // call.signal_pad.world, call.rows_per_rank, 0
            )
        if call.network is not None:
            end_row = row_chunk * route.chunk_rows + rows
            if healthy & (present_rows < end_row):
                record_event(trace_events, slot, WAITING)
                present_rows = wait_for_forward(call, owner, end_row, route.row_vectors)
                healthy = present_rows >= end_row
        if healthy:
            record_event(trace_events, slot + 1, COPYING)
            size_bytes = rows.to(tl.int64) * vectors * 16
            booking = book_link(link, size_bytes)
            offset = (first_row.to(tl.int64) * route.row_vectors + segment * route.segment_vectors) * 16
            target = route.gathered.to(tl.int64) + offset
            copy_block(source + offset, target, route.row_vectors, rows, vectors, CONST)
            if route.scales is not None:
                pull_scales(
                    route.scales, source - route.gathered.to(tl.int64), first_row, tl.where(segment == 0, rows, 0)
                )
            if link is not None:
                record_event(trace_events, slot + 2, RATE_LIMITED)
            healthy = wait_for_link(link, booking, size_bytes, call.abort_flag, owner)
        if healthy:
            next_claim = begin_claim(call, NEXT_CHUNK)
            if CONST.block_m:
                release_rows(call, first_row, rows, segment, CONST.block_m)
            chunk = finish_add(next_claim)
    if healthy:
        release_peers(call, comm_ctas)
