"""The gather alone, of chosen rows and columns into a buffer of their own."""

import triton
import triton.language as tl

from agg.kernels.portable.ag_gemm import GATHER_SIZES
from agg.kernels.portable.block_copy import STEP_BYTES, STEP_ROWS, copy_elements
from agg.kernels.portable.gather_role import Route, stage_shard
from agg.kernels.protocol.call import (
    INTRA_ROLE,
    NEXT_CHUNK,
    Call,
    claim,
    count,
    enter,
    leave,
    release_peers,
    wait_for_shards,
)
from agg.kernels.protocol.emulated_link import EmulatedLink, book_link, wait_for_link
from agg.kernels.protocol.instructions import cdiv, device_function, sum_of
from agg.kernels.protocol.signals import make_abort_flag


@device_function
def _pull_rows(
    call: Call,
    route: Route,
    link: EmulatedLink,
    index: tl.tensor,
    out: tl.tensor,
    out_rows: tl.tensor,
    first_grain: tl.tensor,
    grains: tl.tensor,
    GRAIN: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Tiles of STEP_ROWS rows. Each rank starts at its own share of them, so that they begin at different peers."""
    tiles = cdiv(out_rows, STEP_ROWS)
    columns = grains * GRAIN
    healthy = wait_for_shards(call)
    ticket = claim(call, NEXT_CHUNK)
    while healthy & (ticket < tiles):
        first_row = (ticket + tiles // call.world * call.rank) % tiles * STEP_ROWS
        rows = first_row + tl.arange(0, STEP_ROWS)
        wanted = tl.load(index + rows, mask=rows < out_rows, other=call.rank * call.rows_per_rank)
        owners = wanted // call.rows_per_rank
        size_bytes = sum_of((owners != call.rank).to(tl.int64)) * columns * 2
        booking = book_link(link, size_bytes)
        starts = tl.load(route.sources + owners) + wanted.to(tl.int64) * route.row_vectors * 16
        reads = tl.multiple_of(starts.to(tl.pointer_type(tl.int16)), 16) + first_grain * GRAIN
        height = tl.minimum(STEP_ROWS, out_rows - first_row)
        copy_elements(reads, out + rows.to(tl.int64) * columns, 0, height, columns, STEP_BYTES // 2, STAGES)
        healthy = wait_for_link(link, booking, size_bytes, call.abort_flag, tl.max(owners))
        ticket = claim(call, NEXT_CHUNK)
    return healthy


@triton.jit(do_not_specialize=[*GATHER_SIZES, "out_rows", "first_grain", "grains"])
def gather_rows_kernel(
    state: tl.tensor, inbox: tl.tensor, outbox: tl.tensor,
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor,
    free_at_ns: tl.tensor, ns_per_byte: tl.tensor,
    rank: tl.tensor, world: tl.tensor, rows_per_rank: tl.tensor,
    network: tl.tensor | None, inter_ctas: tl.tensor | None,
    shard: tl.tensor, gathered: tl.tensor, sources: tl.tensor, row_vectors: tl.tensor, piece_rows: tl.tensor,
    segment_vectors: tl.tensor, segments: tl.tensor, chunk_rows: tl.tensor, group_chunks: tl.tensor,
    index: tl.tensor, out: tl.tensor, out_rows: tl.tensor, first_grain: tl.tensor, grains: tl.tensor,
    GRAIN: tl.constexpr, TMA: tl.constexpr, COPY_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Columns are counted in grains of GRAIN elements, which tells the compiler their alignment."""
    abort_flag = make_abort_flag(raised, report, timeout_ms)
    call = Call(
        network, *enter(state, inbox, outbox, network, abort_flag, rank, world, rows_per_rank, chunk_rows, segments)
    )
    count(call, INTRA_ROLE, 1)
    route = Route(
        shard, gathered, sources, row_vectors, piece_rows, segment_vectors, chunk_rows, group_chunks, None
    )
    if stage_shard(call, route, tl.full((), False, tl.int1), None, TMA, COPY_STAGES):
        if _pull_rows(
            call,
            route,
            EmulatedLink(free_at_ns, ns_per_byte),
            index,
            out,
            out_rows,
            first_grain,
            grains,
            GRAIN,
            COPY_STAGES,
        ):
            release_peers(call, tl.num_programs(0))
    leave(call, 0)
