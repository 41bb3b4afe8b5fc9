"""A dispatch's other role for any warp: copy each row's token to its place in the order of the tiles.

Hopper's TMA cannot gather. Gathering by `cp.async` slows every step of every tile, and this is once for each row.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from agg.kernels.portable.moe.signals import NEXT_ROW
from agg.kernels.portable.moe.tables import Tables, load_codes, slot_address, slot_of, token_address
from agg.kernels.protocol.exchange import Exchange
from agg.kernels.protocol.signals import AbortFlag
from agg.kernels.sm90.instructions import from_first_lane, from_lane_wide, lane
from agg.kernels.sm90.moe.send_role import copy_token
from agg.kernels.sm90.moe.signals import Lineup, acquire_tokens, begin_add, join_call, release_lined_up

# A claim is one row until every warp has two, and then grows to so many vectors, which share a fence.
_CLAIMS_PER_CTA, _CLAIM_VECTORS = gl.constexpr(4), gl.constexpr(1024)


@gluon.jit
def line_up_rows(
    exchange: Exchange, abort_flag: AbortFlag, tables: Tables, x: gl.tensor, lineup: Lineup, VECTORS: gl.constexpr
) -> None:
    """Each row of a claim has a lane. After an abort the tables may be half written, so it stops."""
    pending, rows = begin_add(tables, NEXT_ROW), gl.load(tables.offsets + tables.experts)
    epoch, healthy = join_call(exchange, abort_flag)
    size = gl.minimum(rows // (_CLAIMS_PER_CTA * gl.num_programs(0)), _CLAIM_VECTORS // tables.hidden_vectors)
    size = gl.maximum(1, gl.minimum(32, size))
    first = from_first_lane(pending) * size
    while healthy & (first < rows):
        count = gl.minimum(size, rows - first)
        slot = slot_of(load_codes(tables, first + gl.minimum(lane(), count - 1), healthy))
        healthy = acquire_tokens(exchange, abort_flag, epoch, slot)
        # Not before the wait, or an early warp would hold a second claim while others have none.
        pending, sources = begin_add(tables, NEXT_ROW), slot_address(exchange, tables, x, slot)
        if healthy:
            for row in range(count):
                source = from_lane_wide(sources, row)
                copy_token(tables, source, token_address(tables, lineup.rows, first + row) - source, VECTORS)
            release_lined_up(lineup, epoch, first, count)
        first = from_first_lane(pending) * size
