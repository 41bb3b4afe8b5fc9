"""The persistent kernel of GEMM + all-reduce."""

import triton
import triton.language as tl

from agg.kernels.portable.gemm_ar.one_shot import add_rows, compute_for_all
from agg.kernels.portable.gemm_ar.signals import take_next_epoch
from agg.kernels.portable.gemm_ar.two_shot import sum_and_gather
from agg.kernels.portable.gemm_rs import Grid, Operands, compute_partials
from agg.kernels.portable.reduce_role import Sums
from agg.kernels.protocol.all_reduce import Epilogue
from agg.kernels.protocol.call import Call, CtaRoles, announce, enter
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import COMPUTE_ROLE, INTRA_ROLE, Exchange
from agg.kernels.protocol.signals import AbortFlag
from agg.kernels.protocol.trace_events import COPYING, DONE, PER_PARTIAL, SUMMING, WAITING, Trace, record_event


@triton.jit
def gemm_all_reduce_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, last: Exchange, inbox: tl.tensor,
    roles: CtaRoles, grid: Grid, sums: Sums, epilogue: Epilogue, trace: Trace, a_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """The `last` shot goes into a buffer, or with `inbox` into an inbox. One shot has no levels."""
    record_event(trace.events, tl.program_id(0), WAITING)
    ticket, epoch = enter(exchange)
    call, compute_ctas = Call(exchange, abort_flag, None, None, ticket, epoch), tl.num_programs(0) - roles.comm_ctas
    computes, operands = ticket < compute_ctas, Operands(a_tiles, weight_tiles, None)
    role, activity = tl.where(computes, COMPUTE_ROLE, INTRA_ROLE), tl.where(computes, SUMMING, COPYING)
    reduces, reduce_ctas = (
        (computes == 0) | (roles.rejoin != 0),
        tl.where(roles.rejoin != 0, tl.num_programs(0), roles.comm_ctas),
    )
    first_slot = tl.num_programs(0) + grid.blocks * grid.columns * PER_PARTIAL
    if CONST.level_rows == 0:
        shot = Call(last, abort_flag, None, None, ticket, epoch)
        announce(shot, role)
        if computes:
            compute_for_all(shot, grid, operands, sums, link, inbox, compute_ctas, trace.events, CONST)
        if reduces:
            add_rows(shot, sums, epilogue, inbox, reduce_ctas, activity, trace.events, first_slot, CONST)
    else:
        gather = Call(last, abort_flag, None, None, ticket, take_next_epoch(call))
        announce(gather, role)
        if computes:
            compute_partials(call, grid, operands, sums, link, compute_ctas, trace.events, CONST)
        if reduces:
            sum_and_gather(
                call, gather, sums, epilogue, link, inbox, reduce_ctas, activity, trace.events, first_slot, CONST
            )
    record_event(trace.events, trace.end_slot + tl.program_id(0), DONE)
