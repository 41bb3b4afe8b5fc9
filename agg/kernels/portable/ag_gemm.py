"""The persistent kernel of all-gather + GEMM."""

import triton
import triton.language as tl

from agg.kernels.portable.compute_role import Product, Tiling, compute_tiles
from agg.kernels.portable.gather import send_shard
from agg.kernels.portable.push_role import Push, first_tile_event
from agg.kernels.protocol.call import Call, CtaRoles, Network, enter
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import Exchange
from agg.kernels.protocol.signals import AbortFlag
from agg.kernels.protocol.trace_events import DONE, WAITING, Trace, record_event


@triton.jit
def all_gather_gemm_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, network: Network | None,
    network_link: EmulatedLink | None, roles: CtaRoles, push: Push, tiling: Tiling, trace: Trace,
    shard_tiles: tl.tensor_descriptor, gathered_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor, out_tiles: tl.tensor_descriptor, CONST: tl.constexpr,
) -> None:  # fmt: skip
    record_event(trace.events, tl.program_id(0), WAITING)
    ticket, epoch = enter(exchange)
    call = Call(exchange, abort_flag, network, network_link, ticket, epoch)
    send_shard(call, roles, push, link, push.own_first, trace.events, CONST)
    if (ticket >= roles.comm_ctas) | (roles.rejoin != 0):
        product = Product(
            shard_tiles, gathered_tiles, weight_tiles, out_tiles, tiling.out,
            exchange.world * exchange.rows_per_rank, tiling.n_vectors * 8, push.row_vectors, push.cut.vectors,
            tiling.group_m, push.scales,
        )  # fmt: skip
        first_slot = first_tile_event(call, push)
        compute_tiles(call, roles, product, tiling.split_k, tiling.lockstep != 0, trace.events, first_slot, CONST)
    record_event(trace.events, trace.end_slot + tl.program_id(0), DONE)
