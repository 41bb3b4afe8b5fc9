"""What every rank does with the sum over the ranks: add the bias and the residual, and take the RMSNorm."""

import triton
import triton.language as tl

from agg.kernels.portable.reduce_role import Sums, minus_zero
from agg.kernels.protocol.all_reduce import Epilogue
from agg.kernels.protocol.instructions import device_function, loop_bound, narrow, row_sums, widen

# The columns of one step along a single row.
ROW_STEP = tl.constexpr(4096)


@device_function
def add_sources(
    sums: Sums, landed: tl.tensor, places: tl.tensor, inside: tl.tensor, STAGES: tl.constexpr
) -> tl.tensor:
    """The partial sums that have `landed` rank by rank, added in that order and rounded once."""
    slot_bytes = sums.rows.to(tl.int64) * sums.n_vectors * 16
    accumulator = minus_zero(places)
    for source in tl.range(0, loop_bound(sums.world), num_stages=STAGES):
        partial = tl.multiple_of((landed.to(tl.int64) + source * slot_bytes).to(sums.out.dtype), 16)
        accumulator += widen(tl.load(partial + places, inside, 0.0, cache_modifier=".cg"))
    return narrow(accumulator, sums.out.dtype.element_ty)


@device_function
def finish_step(
    sums: Sums, epilogue: Epilogue, healthy: tl.tensor, starts: tl.tensor, real: tl.tensor, columns: tl.tensor,
    values: tl.tensor, squares: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Stores some columns of the hidden state, or NaN unless `healthy`. Returns the rows' `squares` so far."""
    n = sums.n_vectors * 8
    places, inside = starts + columns, real & (columns < n)
    if epilogue.bias is not None:
        values += widen(tl.load(epilogue.bias + columns, columns < n, 0.0))
    if epilogue.residual is not None:
        values += widen(tl.load(epilogue.residual + places, inside, 0.0))
    rounded = narrow(tl.where(healthy, values, float("nan")), sums.out.dtype.element_ty)
    tl.store(sums.out + places, rounded, inside)
    if epilogue.norm_weight is not None:
        squares += row_sums(widen(rounded) * widen(rounded))
    return squares


@device_function
def normalise(
    sums: Sums, epilogue: Epilogue, starts: tl.tensor, real: tl.tensor, squares: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """If there is a norm. The barrier puts this CTA's stores of the rows before it reads them back."""
    if epilogue.norm_weight is not None:
        n = sums.n_vectors * 8
        scales = tl.rsqrt(squares / n + epilogue.eps)[:, None]
        tl.debug_barrier()
        for column in range(0, loop_bound(n), WIDTH):
            columns = (column + tl.arange(0, WIDTH))[None, :]
            inside = real & (columns < n)
            values = widen(tl.load(sums.out + starts + columns, inside, cache_modifier=".cg"))
            values = values * scales * widen(tl.load(epilogue.norm_weight + columns, columns < n))
            tl.store(epilogue.normed + starts + columns, narrow(values, sums.out.dtype.element_ty), inside)


@device_function
def finish_rows(
    sums: Sums, epilogue: Epilogue, landed: tl.tensor, healthy: tl.tensor, row: tl.tensor, end_row: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ADDS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Up to HEIGHT whole rows, or NaN unless `healthy`. Their sum has `landed`, or with ADDS its parts have."""
    n, rows = sums.n_vectors * 8, (row + tl.arange(0, HEIGHT))[:, None]
    starts, real = rows.to(tl.int64) * n, rows < tl.minimum(end_row, epilogue.m)
    squares = tl.full((HEIGHT,), 0, tl.float32)
    for column in tl.range(0, loop_bound(n), WIDTH, num_stages=1 if ADDS else STAGES):
        columns = (column + tl.arange(0, WIDTH))[None, :]
        places, inside = starts + columns, real & (columns < n)
        if ADDS:
            values = widen(add_sources(sums, landed, places, inside, STAGES))
        else:
            values = widen(tl.load(landed.to(sums.out.dtype) + places, inside, 0.0, cache_modifier=".cg"))
        squares = finish_step(sums, epilogue, healthy, starts, real, columns, values, squares)
    normalise(sums, epilogue, starts, real, squares, WIDTH)


@triton.jit
def epilogue_kernel(sums: Sums, epilogue: Epilogue, summed: tl.tensor) -> None:
    """For the baselines, whose sum is all there: a CTA for each row."""
    row = tl.program_id(0)
    finish_rows(sums, epilogue, summed, tl.full((), True, tl.int1), row, row + 1, 1, ROW_STEP, False, 1)
