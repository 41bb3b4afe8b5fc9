"""The persistent kernel of all-gather + GEMM."""

import triton
import triton.language as tl

from agg.kernels.portable.compute_role import Product, Tiling, compute_tiles
from agg.kernels.portable.gather_role import Route, pull_chunks, stage_shard
from agg.kernels.portable.put_role import exchange_shards
from agg.kernels.protocol.call import Call, CtaRoles, Setup, leave, next_epoch, take_ticket
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.instructions import cdiv
from agg.kernels.protocol.trace_events import DONE, WAITING, Trace, record_event


@triton.jit
def all_gather_gemm_kernel(
    setup: Setup, roles: CtaRoles, route: Route, link: EmulatedLink | None, tiling: Tiling, trace: Trace,
    shard_tiles: tl.tensor_descriptor, gathered_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor, out_tiles: tl.tensor_descriptor, CONST: tl.constexpr,
) -> None:  # fmt: skip
    record_event(trace.events, tl.program_id(0), WAITING)
    call = Call(*setup, next_epoch(setup))
    ticket = take_ticket(call, roles)
    communicates = ticket < roles.comm_ctas
    if ticket < roles.stage_ctas:
        healthy = stage_shard(call, route, communicates, trace.events, CONST)
        if communicates:
            if call.network is not None:
                if ticket < roles.inter_ctas:
                    healthy = exchange_shards(call, route, healthy, trace.events, CONST)
            pull_chunks(call, route, link, healthy, roles.comm_ctas, trace.events, CONST)
    if (ticket >= roles.comm_ctas) | (roles.rejoin != 0):
        PER_VECTOR: tl.constexpr = 128 // shard_tiles.dtype.primitive_bitwidth
        k, segment_depth = route.row_vectors * PER_VECTOR, route.segment_vectors * PER_VECTOR
        product = Product(
            shard_tiles, gathered_tiles, weight_tiles, out_tiles, tiling.out,
            tiling.n_vectors * 8, k, segment_depth, tiling.group_m, route.scales,
        )  # fmt: skip
        compute_tiles(call, product, tiling.split_k, tiling.lockstep != 0, communicates, trace.events, CONST)
    record_event(trace.events, trace.end_slot + tl.program_id(0), DONE)
    leave(call, cdiv(call.world * call.rows_per_rank, CONST.block_m))
