"""The gather baseline on a paced link: the link's own time, with no protocol to pay for."""

import triton
import triton.language as tl

from agg.kernels.blocks import copy_block
from agg.kernels.flags import make_alarm
from agg.kernels.instructions import cdiv
from agg.kernels.pacing import Pace, book_link, wait_for_link


@triton.jit(do_not_specialize=["timeout_ms", "m", "rows_per_rank", "row_vectors", "chunk_rows", "segment_vectors"])
def paced_gather_kernel(
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor,
    free_at_ns: tl.tensor, ns_per_byte: tl.tensor,
    shard: tl.tensor, gathered: tl.tensor, peers: tl.tensor, m: tl.tensor, rows_per_rank: tl.tensor,
    row_vectors: tl.tensor, segment_vectors: tl.tensor, chunk_rows: tl.tensor,
    TMA: tl.constexpr, COPY_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Rank 0's gather. Half the CTAs copy its shard meanwhile, so the link is busy from the start.

    No CTA waits for another, so chunks can be dealt out by index.
    """
    alarm, pace = make_alarm(raised, report, timeout_ms), Pace(free_at_ns, ns_per_byte)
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
        booking = book_link(pace, link_bytes)
        offset = (row.to(tl.int64) * row_vectors + first_vector) * 16
        copy_block(source + offset, gathered.to(tl.int64) + offset, row_vectors, rows, vectors, TMA, COPY_STAGES)
        healthy = wait_for_link(pace, booking, link_bytes, alarm, row // rows_per_rank)
        chunk += team
