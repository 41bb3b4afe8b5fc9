"""The gather baseline on a paced link: the link's own time, with no protocol to pay for."""

import triton
import triton.language as tl

from agg.kernels.copy import Route, copy_rows
from agg.kernels.flags import make_alarm
from agg.kernels.pacing import Pace, book_link, wait_for_link


@triton.jit(do_not_specialize=["timeout_ms", "m", "rows_per_rank", "row_vectors", "chunk_rows", "own_ctas"])
def paced_gather_kernel(
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor,
    free_at_ns: tl.tensor, ns_per_row: tl.tensor,
    shard: tl.tensor, gathered: tl.tensor, peers: tl.tensor,
    m: tl.tensor, rows_per_rank: tl.tensor, row_vectors: tl.tensor, chunk_rows: tl.tensor, own_ctas: tl.tensor,
    STEP_WORDS: tl.constexpr, COPY_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Rank 0's gather. `own_ctas` copy its shard meanwhile, so the link is busy from the start.

    No CTA waits for another, so chunks can be dealt out by index.
    """
    route = Route(shard, gathered, peers, row_vectors, chunk_rows)
    link_ctas = tl.num_programs(0) - own_ctas
    cta = tl.program_id(0)
    if cta < link_ctas:
        alarm = make_alarm(raised, report, timeout_ms)
        row = rows_per_rank + cta * chunk_rows
        while row < m:
            rows = tl.minimum(chunk_rows, m - row)
            arrival_ns = book_link(Pace(free_at_ns, ns_per_row), rows)
            copy_rows(peers.to(tl.int64), route, row, rows, STEP_WORDS, COPY_STAGES)
            healthy = wait_for_link(arrival_ns, alarm, row // rows_per_rank, 0)
            row = tl.where(healthy, row + link_ctas * chunk_rows, m)
    else:
        row = (cta - link_ctas) * chunk_rows
        while row < rows_per_rank:
            rows = tl.minimum(chunk_rows, rows_per_rank - row)
            copy_rows(shard.to(tl.int64), route, row, rows, STEP_WORDS, COPY_STAGES)
            row += own_ctas * chunk_rows
