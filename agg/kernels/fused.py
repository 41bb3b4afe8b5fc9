"""The persistent kernels: all-gather + GEMM, and the same all-gather alone."""

import triton
import triton.language as tl

from agg.kernels.copy import Route, copy_chunks
from agg.kernels.flags import Mailbox, make_alarm
from agg.kernels.gemm import compute_tiles
from agg.kernels.pacing import Pace
from agg.kernels.protocol import COMM_ROLE, COMPUTE_ROLE, TICKETS, claim, count_role, enter, leave

# Never specialised on their value, so that one binary serves every shape, rank and split.
GATHER_SIZES = ["timeout_ms", "rank", "world", "rows_per_rank", "row_vectors", "chunk_rows"]


@triton.jit(do_not_specialize=[*GATHER_SIZES, "n", "k", "group_m", "comm_ctas", "rejoin"])
def all_gather_gemm_kernel(
    state: tl.tensor, inbox: tl.tensor, outbox: tl.tensor,
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor,
    free_at_ns: tl.tensor, ns_per_row: tl.tensor,
    rank: tl.tensor, world: tl.tensor, rows_per_rank: tl.tensor,
    shard: tl.tensor, gathered: tl.tensor, sources: tl.tensor, row_vectors: tl.tensor, chunk_rows: tl.tensor,
    shard_tiles: tl.tensor_descriptor, gathered_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor, out_tiles: tl.tensor_descriptor,
    n: tl.tensor, k: tl.tensor, group_m: tl.tensor, comm_ctas: tl.tensor, rejoin: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TMA: tl.constexpr,
    STEP_WORDS: tl.constexpr, COPY_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    alarm = make_alarm(raised, report, timeout_ms)
    call = enter(state, Mailbox(inbox, outbox, world), alarm, rank, rows_per_rank)
    # The first tickets copy: the producers are running before anything waits for them.
    copies = claim(call, TICKETS) < comm_ctas
    if copies:
        count_role(call, COMM_ROLE)
        route = Route(shard, gathered, sources, row_vectors, chunk_rows)
        copy_chunks(call, route, Pace(free_at_ns, ns_per_row), BLOCK_M, STEP_WORDS, COPY_STAGES)
    else:
        count_role(call, COMPUTE_ROLE)
    if (copies == 0) | (rejoin != 0):
        compute_tiles(
            call, shard_tiles, gathered_tiles, weight_tiles, out_tiles,
            n, k, group_m, BLOCK_M, BLOCK_N, BLOCK_K, TMA,
        )  # fmt: skip
    leave(call, BLOCK_M)


@triton.jit(do_not_specialize=GATHER_SIZES)
def all_gather_kernel(
    state: tl.tensor, inbox: tl.tensor, outbox: tl.tensor,
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor,
    free_at_ns: tl.tensor, ns_per_row: tl.tensor,
    rank: tl.tensor, world: tl.tensor, rows_per_rank: tl.tensor,
    shard: tl.tensor, gathered: tl.tensor, sources: tl.tensor, row_vectors: tl.tensor, chunk_rows: tl.tensor,
    BLOCK_M: tl.constexpr, STEP_WORDS: tl.constexpr, COPY_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    alarm = make_alarm(raised, report, timeout_ms)
    call = enter(state, Mailbox(inbox, outbox, world), alarm, rank, rows_per_rank)
    count_role(call, COMM_ROLE)
    route = Route(shard, gathered, sources, row_vectors, chunk_rows)
    copy_chunks(call, route, Pace(free_at_ns, ns_per_row), BLOCK_M, STEP_WORDS, COPY_STAGES)
    leave(call, BLOCK_M)
