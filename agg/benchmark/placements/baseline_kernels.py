"""The baselines' kernels: a gather on a rate-limited link, and ordering a stream against the peers or that link."""

import triton
import triton.language as tl

from agg.kernels.portable.block_copy import copy_block
from agg.kernels.protocol.call import AT_BARRIER, BARRIERS
from agg.kernels.protocol.emulated_link import EmulatedLink, book_link, wait_for_link, wait_for_time
from agg.kernels.protocol.instructions import cdiv, now_ns
from agg.kernels.protocol.signals import FOR_BARRIER, SignalPad, make_abort_flag, post_to_all, wait_for_all


@triton.jit(do_not_specialize=["timeout_ms", "m", "rows_per_rank", "row_vectors", "chunk_rows", "segment_vectors"])
def rate_limited_gather_kernel(
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor,
    free_at_ns: tl.tensor, ns_per_byte: tl.tensor,
    shard: tl.tensor, gathered: tl.tensor, peers: tl.tensor, m: tl.tensor, rows_per_rank: tl.tensor,
    row_vectors: tl.tensor, segment_vectors: tl.tensor, chunk_rows: tl.tensor,
    TMA: tl.constexpr, COPY_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Rank 0's gather. Half the CTAs copy its shard meanwhile, so the link is busy from the start.

    No CTA waits for another, so chunks can be dealt out by index.
    """
    abort_flag, link = make_abort_flag(raised, report, timeout_ms), EmulatedLink(free_at_ns, ns_per_byte)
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
        copy_block(source + offset, gathered.to(tl.int64) + offset, row_vectors, rows, vectors, TMA, COPY_STAGES)
        healthy = wait_for_link(link, booking, link_bytes, abort_flag, row // rows_per_rank)
        chunk += team


@triton.jit(do_not_specialize=["timeout_ms", "world"])
def barrier_kernel(
    state: tl.tensor, inbox: tl.tensor, outbox: tl.tensor,
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor, world: tl.tensor,
) -> None:  # fmt: skip
    signal_pad = SignalPad(inbox, outbox, world)
    count = tl.load(state + BARRIERS) + 1
    post_to_all(signal_pad, AT_BARRIER, count)
    wait_for_all(signal_pad, AT_BARRIER, count, make_abort_flag(raised, report, timeout_ms), FOR_BARRIER)
    tl.store(state + BARRIERS, count)


@triton.jit(do_not_specialize=["timeout_ms", "step", "world"])
def shard_arrival_kernel(
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor,
    free_at_ns: tl.tensor, shard_ns: tl.tensor, step: tl.tensor, world: tl.tensor,
) -> None:  # fmt: skip
    """Step 0 books the emulated link for all the peers' shards. Step s ends when the link has carried s of them."""
    to_come_ns = ((world - 1 - step) * shard_ns).to(tl.int64)
    if step == 0:
        tl.store(free_at_ns, now_ns() + to_come_ns)
    else:
        wait_for_time(tl.load(free_at_ns) - to_come_ns, make_abort_flag(raised, report, timeout_ms), step)
