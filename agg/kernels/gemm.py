"""The compute role: multiply output tiles in the order that their rows arrive."""

import triton.language as tl

from agg.kernels.instructions import accumulate, device_function, loop_bound, narrow
from agg.kernels.protocol import NEXT_TILE, Call, acquire_rows, claim


@device_function
def locate_tile(
    tile: tl.tensor,
    first_block: tl.tensor,
    row_blocks: tl.tensor,
    column_blocks: tl.tensor,
    group_m: tl.tensor,
) -> tl.tuple:
    """A tile's row block and column block.

    Row blocks go round from `first_block`, as the copy does. They are taken `group_m` at a
    time, column by column, so that tiles which run together share their operands in L2.
    """
    group_start = tile // (group_m * column_blocks) * group_m
    height = tl.minimum(group_m, row_blocks - group_start)
    in_group = tile - group_start * column_blocks
    return (first_block + group_start + in_group % height) % row_blocks, in_group // height


@device_function
def compute_tiles(
    call: Call,
    shard: tl.tensor_descriptor,
    gathered: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    n: tl.tensor,
    k: tl.tensor,
    group_m: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """A tile whose rows never arrive is filled with NaN."""
    m = call.world * call.rows_per_rank
    own_row = call.rank * call.rows_per_rank
    row_blocks = tl.cdiv(m, BLOCK_M)
    column_blocks = tl.cdiv(n, BLOCK_N)
    tile = claim(call, NEXT_TILE)
    while tile < row_blocks * column_blocks:
        block, column_block = locate_tile(tile, tl.cdiv(own_row, BLOCK_M), row_blocks, column_blocks, group_m)
        row = block * BLOCK_M
        column = column_block * BLOCK_N
        rows = tl.minimum(BLOCK_M, m - row)
        # Rows wholly in the own shard are read in place, so they need not wait to be staged.
        if (row >= own_row) & (row + rows <= own_row + call.rows_per_rank):
            a, a_row, arrived = shard, row - own_row, tl.full((), True, tl.int1)
        else:
            a, a_row, arrived = gathered, row, acquire_rows(call, block, rows, BLOCK_M, TMA)
        total = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
        for depth in range(0, loop_bound(tl.where(arrived, k, 0)), BLOCK_K):
            total = accumulate(a.load([a_row, depth]), weight.load([column, depth]), total)
        # Poisoned here and not through the initial sum, which would make ptxas serialise wgmma.
        out.store([row, column], narrow(tl.where(arrived, total, float("nan")), out.dtype))
        tile = claim(call, NEXT_TILE)
