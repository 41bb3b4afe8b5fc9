"""The end of a last shot that lands in an inbox."""

import triton.language as tl

from agg.kernels.portable.gemm_ar.epilogue import finish_step, normalise
from agg.kernels.portable.inbox import take_values
from agg.kernels.portable.reduce_role import Sums
from agg.kernels.protocol.all_reduce import Epilogue
from agg.kernels.protocol.call import Call
from agg.kernels.protocol.instructions import device_function, loop_bound, narrow, widen


@device_function
def finish_from_inbox(
    call: Call, sums: Sums, epilogue: Epilogue, healthy: tl.tensor, row: tl.tensor, end_row: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ADDS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `finish_rows`, and returns `healthy`. Rows of padding are taken too."""
    n, rows = sums.n_vectors * 8, (row + tl.arange(0, HEIGHT))[:, None]
    starts, real = rows.to(tl.int64) * n, rows < tl.minimum(end_row, epilogue.m)
    squares = tl.full((HEIGHT,), 0, tl.float32)
    for column in range(0, loop_bound(n), WIDTH):
        columns = (column + tl.arange(0, WIDTH))[None, :]
        inside = (rows < end_row) & (columns < n)
        values, healthy = take_values(call, sums, healthy, row, starts + columns, inside, ADDS)
        values = widen(narrow(values, sums.out.dtype.element_ty))
        squares = finish_step(sums, epilogue, healthy, starts, real, columns, values, squares)
    normalise(sums, epilogue, starts, real, squares, WIDTH)
    return healthy
