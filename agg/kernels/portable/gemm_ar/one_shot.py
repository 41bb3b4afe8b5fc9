"""One shot: every rank pushes its whole partial product to all, and adds up all of them itself.

The buffer is that of a reduce-scatter in which each rank owns every row, so `rows_per_rank` is M.
"""

import triton.language as tl

from agg.kernels.portable.fp8 import multiply_whole_k
from agg.kernels.portable.gemm_ar.epilogue import ROW_STEP, Epilogue, finish_rows
from agg.kernels.portable.gemm_ar.signals import acquire_row_of_cells, broadcast_cells
from agg.kernels.portable.gemm_rs import Grid, Operands
from agg.kernels.portable.reduce_role import Sums
from agg.kernels.portable.tile_steps import subtiles
from agg.kernels.protocol.call import Call, claim, end_claims, wait_for_buffer
from agg.kernels.protocol.emulated_link import EmulatedLink, book_link, signal_time, wait_for_signal_time
from agg.kernels.protocol.exchange import NEXT_CHUNK, NEXT_TILE, PEER_DATA, peer_word, sender
from agg.kernels.protocol.instructions import device_function, loop_bound, narrow
from agg.kernels.protocol.tile_order import swizzle
from agg.kernels.protocol.trace_events import COMPUTING, PER_PARTIAL, PER_STRIP, WAITING, record_event


@device_function
def push_to_all(call: Call, sums: Sums, row: tl.tensor, column: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Into this rank's part of every buffer, its own last. Returns the bytes that went to other ranks."""
    HEIGHT: tl.constexpr = block.shape[0]
    WIDTH: tl.constexpr = block.shape[1]
    exchange, n = call.exchange, sums.n_vectors * 8
    rows, columns = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    inside = (rows < sums.rows - row) & (columns < n - column)
    for step in range(0, loop_bound(exchange.world)):
        peer = (exchange.rank + 1 + step) % exchange.world
        first = (sender(exchange, peer) * sums.rows + row).to(tl.int64) * n + column
        start = (tl.load(peer_word(exchange, peer, PEER_DATA)) + first * 2).to(sums.out.dtype)
        tl.store(tl.multiple_of(start, 16) + (rows * n + columns), block, inside)
    elements = tl.minimum(HEIGHT, sums.rows - row) * tl.maximum(0, tl.minimum(WIDTH, n - column))
    return elements * 2 * (exchange.world - 1)


@device_function
def compute_for_all(
    call: Call, grid: Grid, operands: Operands, sums: Sums, link: EmulatedLink | None, ctas: tl.tensor,
    trace_events: tl.tensor | None, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """A CTA seldom has a second tile, so each is released at once."""
    tiles, n = grid.blocks * grid.columns, sums.n_vectors * 8
    tile = claim(call, NEXT_TILE)
    healthy = wait_for_buffer(call)
    while healthy & (tile < tiles):
        slot = tl.num_programs(0) + tile * PER_PARTIAL
        record_event(trace_events, slot, COMPUTING)
        block, column_block = swizzle(tile, grid.blocks, grid.columns, grid.group)
        row, column = block * CONST.block_m, column_block * CONST.block_n
        accumulator = multiply_whole_k(operands.a, row, operands.weight, column, grid.k, CONST)
        left, right = subtiles(narrow(accumulator, sums.out.dtype.element_ty))
        link_bytes = push_to_all(call, sums, row, column, left)
        link_bytes += push_to_all(call, sums, row, column + CONST.block_n // 2, right)
        record_event(trace_events, slot + 1, WAITING)
        due_ns = signal_time(link, book_link(link, link_bytes), link_bytes)
        healthy = wait_for_signal_time(link, due_ns, call.abort_flag, call.exchange.rank)
        if healthy:
            rows, columns = tl.minimum(CONST.block_m, sums.rows - row), tl.minimum(CONST.block_n, n - column)
            broadcast_cells(call, row, rows, column, columns, n)
        tile = claim(call, NEXT_TILE)
    end_claims(call, NEXT_TILE, tile, tiles, ctas)


@device_function
def add_rows(
    call: Call, sums: Sums, epilogue: Epilogue, ctas: tl.tensor, activity: tl.tensor,
    trace_events: tl.tensor | None, first_slot: tl.tensor, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """A row at a time, which spreads few rows over many SMs. After an abort it goes on, to poison the rest."""
    healthy = tl.full((), True, tl.int1)
    row = claim(call, NEXT_CHUNK)
    while row < sums.rows:
        record_event(trace_events, first_slot + row * PER_STRIP, WAITING)
        if healthy:
            healthy = acquire_row_of_cells(call, row, sums.n_vectors * 8)
        record_event(trace_events, first_slot + row * PER_STRIP + 1, activity)
        finish_rows(sums, epilogue, call.exchange.data, healthy, row, row + 1, 1, ROW_STEP, True, CONST.load_stages)
        row = claim(call, NEXT_CHUNK)
    end_claims(call, NEXT_CHUNK, row, sums.rows, ctas)
