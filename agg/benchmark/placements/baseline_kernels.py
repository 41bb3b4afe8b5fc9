"""The baselines' kernels: a gather on a rate-limited link, and ordering a stream against the peers or that link."""

from typing import NamedTuple

import triton
import triton.language as tl

from agg.kernels.portable.block_copy import copy_block
from agg.kernels.protocol.call import BARRIERS
from agg.kernels.protocol.emulated_link import (
    EmulatedLink,
    book_link,
    wait_for_latency,
    wait_for_link,
    wait_for_time,
)
from agg.kernels.protocol.instructions import cdiv, now_ns
from agg.kernels.protocol.signals import FOR_BARRIER, AbortFlag, SignalPad, meet_neighbours


class SoloGather(NamedTuple):
    """Widths are in 16-byte vectors."""

    shard: tl.tensor
    gathered: tl.tensor
    peers: tl.tensor  # all of A, of which only the peers' rows are read
    m: tl.tensor
    rows_per_rank: tl.tensor
    row_vectors: tl.tensor
    segment_vectors: tl.tensor
    chunk_rows: tl.tensor


@triton.jit
def rate_limited_gather_kernel(
    gather: SoloGather, link: EmulatedLink | None, abort_flag: AbortFlag, CONST: tl.constexpr
) -> None:
    """Rank 0's gather. Half the CTAs copy its shard meanwhile, so the link is busy from the start.

    No CTA waits for another, so chunks can be dealt out by index.
    """
    shard, gathered, peers, m, rows_per_rank, row_vectors, segment_vectors, chunk_rows = gather
    team = tl.num_programs(0) // 2
    on_link = tl.program_id(0) < team
    source = tl.where(on_link, peers.to(tl.int64), shard.to(tl.int64))
    first, end = tl.where(on_link, rows_per_rank, 0), tl.where(on_link, m, rows_per_rank)
    segments = cdiv(row_vectors, segment_vectors)
    chunk = tl.program_id(0) % team
    healthy = tl.full((), True, tl.int1)
    while healthy & (chunk < cdiv(end - first, chunk_rows) * segments):
        row, first_vector = first + chunk // segments * chunk_rows, chunk % segments * segment_vectors
        rows, vectors = tl.minimum(chunk_rows, end - row), tl.minimum(segment_vectors, row_vectors - first_vector)
        link_bytes = tl.where(on_link, rows.to(tl.int64) * vectors * 16, 0)
        booking = book_link(link, link_bytes)
        offset = (row.to(tl.int64) * row_vectors + first_vector) * 16
        copy_block(source + offset, gathered.to(tl.int64) + offset, row_vectors, rows, vectors, CONST)
        healthy = wait_for_link(link, booking, link_bytes, abort_flag, row // rows_per_rank)
        chunk += team
    if on_link:
        wait_for_latency(link, abort_flag, m // rows_per_rank - 1)


@triton.jit
def barrier_kernel(state: tl.tensor, signal_pad: SignalPad, abort_flag: AbortFlag) -> None:
    count = tl.load(state + BARRIERS) + 1
    meet_neighbours(signal_pad, count, abort_flag, FOR_BARRIER)
    tl.store(state + BARRIERS, count)


@triton.jit
def shard_arrival_kernel(
    abort_flag: AbortFlag, link: EmulatedLink, shard_ns: tl.tensor, step: tl.tensor, world: tl.tensor
) -> None:
    """Step 0 books the link for all the peers' shards. Step s ends the latency after it has carried s of them."""
    to_come_ns = ((world - 1 - step) * shard_ns).to(tl.int64)
    if step == 0:
        tl.store(link.free_at_ns, now_ns() + to_come_ns)
    else:
        wait_for_time(tl.load(link.free_at_ns) - to_come_ns + link.latency_ns, abort_flag, step)
