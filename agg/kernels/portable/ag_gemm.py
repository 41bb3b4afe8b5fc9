"""The persistent kernels: all-gather + GEMM, and the same all-gather alone."""

import triton
import triton.language as tl

from agg.kernels.portable.compute_role import Product, compute_tiles
from agg.kernels.portable.gather_role import Route, pull_chunks, stage_shard
from agg.kernels.portable.put_role import exchange_shards
from agg.kernels.portable.scales import open_scales
from agg.kernels.portable.split_k import SplitK
from agg.kernels.protocol.call import (
    COMPUTE_ROLE,
    INTER_ROLE,
    INTRA_ROLE,
    TICKETS,
    Call,
    claim,
    count,
    enter,
    leave,
)
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.instructions import cdiv, device_function
from agg.kernels.protocol.signals import make_abort_flag
from agg.kernels.protocol.trace_events import DONE, WAITING, record_event

# Never specialised on their value, so that one binary serves every shape, rank and split.
GATHER_SIZES = [
    "timeout_ms", "rank", "world", "rows_per_rank",
    "inter_ctas", "row_vectors", "piece_rows", "segment_vectors", "segments", "chunk_rows", "group_chunks",
]  # fmt: skip
_GEMM_SIZES = [
    "n_vectors", "group_m", "shard_stride", "weight_stride", "split_tiles", "split_parts", "taper_parts",
    "comm_ctas", "stage_ctas", "rejoin", "lockstep", "end_slot",
]  # fmt: skip
# FP8's scales are slices, and may start anywhere.
_UNALIGNED = ["shard_scales", "weight_scales"]


@device_function
def _take_ticket(call: Call, inter_ctas: tl.tensor | None, comm_ctas: tl.tensor) -> tl.tensor:
    """The first tickets copy, for other nodes before this one: producers run before anything waits for them."""
    ticket = claim(call, TICKETS)
    role = tl.where(ticket < comm_ctas, INTRA_ROLE, COMPUTE_ROLE)
    if call.network is not None:
        role = tl.where(ticket < inter_ctas, INTER_ROLE, role)
    count(call, role, 1)
    return ticket


@triton.jit(do_not_specialize=GATHER_SIZES + _GEMM_SIZES, do_not_specialize_on_alignment=_UNALIGNED)
def all_gather_gemm_kernel(
    state: tl.tensor, inbox: tl.tensor, outbox: tl.tensor,
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor,
    free_at_ns: tl.tensor, ns_per_byte: tl.tensor,
    rank: tl.tensor, world: tl.tensor, rows_per_rank: tl.tensor,
    network: tl.tensor | None, inter_ctas: tl.tensor | None,
    shard: tl.tensor, gathered: tl.tensor, sources: tl.tensor, row_vectors: tl.tensor, piece_rows: tl.tensor,
    segment_vectors: tl.tensor, segments: tl.tensor, chunk_rows: tl.tensor, group_chunks: tl.tensor,
    shard_tiles: tl.tensor_descriptor, gathered_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor, out_tiles: tl.tensor_descriptor,
    out: tl.tensor, n_vectors: tl.tensor, group_m: tl.tensor,
    shard_scales: tl.tensor | None, shard_stride: tl.tensor | None,
    weight_scales: tl.tensor | None, weight_stride: tl.tensor | None,
    split_tiles: tl.tensor, split_parts: tl.tensor, taper_parts: tl.tensor, partial_sums: tl.tensor,
    comm_ctas: tl.tensor, stage_ctas: tl.tensor, rejoin: tl.tensor, lockstep: tl.tensor,
    trace_events: tl.tensor | None, end_slot: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TMA: tl.constexpr,
    COPY_STAGES: tl.constexpr, NVSHMEM: tl.constexpr, TRANSPOSED: tl.constexpr, SUMS: tl.constexpr,
) -> None:  # fmt: skip
    record_event(trace_events, tl.program_id(0), WAITING)
    abort_flag = make_abort_flag(raised, report, timeout_ms)
    call = Call(
        network, *enter(state, inbox, outbox, network, abort_flag, rank, world, rows_per_rank, chunk_rows, segments)
    )
    ticket = _take_ticket(call, inter_ctas, comm_ctas)
    if shard_scales is None:
        scales: tl.constexpr = None
    else:
        scales = open_scales(call, gathered, row_vectors, shard_scales, shard_stride, weight_scales, weight_stride)
    if ticket < stage_ctas:
        route = Route(
            shard, gathered, sources, row_vectors, piece_rows, segment_vectors, chunk_rows, group_chunks, scales
        )
        healthy = stage_shard(call, route, ticket < comm_ctas, trace_events, TMA, COPY_STAGES)
        if ticket < comm_ctas:
            if network is not None:
                if ticket < inter_ctas:
                    healthy = exchange_shards(
                        call, route, healthy, trace_events, BLOCK_M, NVSHMEM, TMA, COPY_STAGES
                    )
            link = EmulatedLink(free_at_ns, ns_per_byte)
            pull_chunks(call, route, link, healthy, comm_ctas, trace_events, BLOCK_M, TMA, COPY_STAGES)
    if (ticket >= comm_ctas) | (rejoin != 0):
        PER_VECTOR: tl.constexpr = 128 // shard_tiles.dtype.primitive_bitwidth
        product = Product(
            shard_tiles, gathered_tiles, weight_tiles, out_tiles, out,
            n_vectors * 8, row_vectors * PER_VECTOR, segment_vectors * PER_VECTOR, group_m, scales,
        )  # fmt: skip
        split = SplitK(split_tiles, split_parts, taper_parts != 0, partial_sums)
        compute_tiles(
            call, product, split, lockstep != 0, ticket < comm_ctas, trace_events,
            BLOCK_M, BLOCK_N, BLOCK_K, TMA, TRANSPOSED, SUMS,
        )  # fmt: skip
    record_event(trace_events, end_slot + tl.program_id(0), DONE)
    leave(call, cdiv(world * rows_per_rank, BLOCK_M))


@triton.jit(do_not_specialize=GATHER_SIZES)
def all_gather_kernel(
    state: tl.tensor, inbox: tl.tensor, outbox: tl.tensor,
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor,
    free_at_ns: tl.tensor, ns_per_byte: tl.tensor,
    rank: tl.tensor, world: tl.tensor, rows_per_rank: tl.tensor,
    network: tl.tensor | None, inter_ctas: tl.tensor | None,
    shard: tl.tensor, gathered: tl.tensor, sources: tl.tensor, row_vectors: tl.tensor, piece_rows: tl.tensor,
    segment_vectors: tl.tensor, segments: tl.tensor, chunk_rows: tl.tensor, group_chunks: tl.tensor,
    TMA: tl.constexpr, COPY_STAGES: tl.constexpr, NVSHMEM: tl.constexpr,
) -> None:  # fmt: skip
    abort_flag = make_abort_flag(raised, report, timeout_ms)
    call = Call(
        network, *enter(state, inbox, outbox, network, abort_flag, rank, world, rows_per_rank, chunk_rows, segments)
    )
    ticket = _take_ticket(call, inter_ctas, tl.num_programs(0))
    route = Route(
        shard, gathered, sources, row_vectors, piece_rows, segment_vectors, chunk_rows, group_chunks, None
    )
    healthy = stage_shard(call, route, tl.full((), False, tl.int1), None, TMA, COPY_STAGES)
    if network is not None:
        if ticket < inter_ctas:
            healthy = exchange_shards(call, route, healthy, None, 0, NVSHMEM, TMA, COPY_STAGES)
    pull_chunks(
        call, route, EmulatedLink(free_at_ns, ns_per_byte), healthy, tl.num_programs(0), None, 0, TMA, COPY_STAGES
    )
    leave(call, 0)
