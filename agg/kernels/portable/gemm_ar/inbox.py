"""A shot whose flags are in its data. There is no fence to wait for, and no second read after a poll."""

import triton.language as tl

from agg.kernels.portable.gemm_ar.epilogue import finish_step, minus_zero, normalise
from agg.kernels.portable.reduce_role import Sums
from agg.kernels.protocol.all_reduce import Epilogue
from agg.kernels.protocol.call import Call, keep_waiting_for
from agg.kernels.protocol.instructions import device_function, loop_bound, lowest, narrow, now_ns, widen
from agg.kernels.protocol.signals import FOR_PARTIAL, FOR_ROWS, is_raised

_SOURCES_AT_ONCE = tl.constexpr(4)
# As an inbox would hold it. Adding it changes nothing.
_MINUS_ZERO = tl.constexpr(0x7FFF)


@device_function
def for_inbox(bits: tl.tensor) -> tl.tensor:
    """Of int16. An inbox holds a value's complement, and 0 until that has come, so each value is its own flag.

    Only a NaN could become 0, and it goes as another NaN.
    """
    return ~bits | (bits == -1).to(tl.int16)


@device_function
def is_intact(call: Call) -> tl.tensor:
    """An abort leaves values in the inboxes, which no later call must take for its own."""
    return is_raised(call.abort_flag) == 0


@device_function
def is_missing(bits: tl.tensor) -> tl.tensor:
    return bits == 0


@device_function
def _poll(sums: Sums, slots: tl.tensor, inside: tl.tensor, sources: tl.tensor, AT_ONCE: tl.constexpr) -> tl.tuple:
    """The sum in rank order, and the first source of which something is missing."""
    slot_elements = sums.rows.to(tl.int64) * sums.n_vectors * 8
    accumulator, late = minus_zero(inside), tl.full(inside.shape, 0, tl.int32) + sources
    wanted = tl.where(inside, sources, 0)
    for first in range(0, loop_bound(sources), AT_ONCE):
        for index in tl.static_range(AT_ONCE):
            source = first + index
            bits = tl.load(slots + source * slot_elements, source < wanted, _MINUS_ZERO, volatile=True)
            late = tl.where(is_missing(bits), tl.minimum(late, source), late)
            accumulator += widen((~bits).to(sums.out.dtype.element_ty, bitcast=True))
    return accumulator, lowest(late)


@device_function
def _take(
    call: Call, sums: Sums, healthy: tl.tensor, row: tl.tensor, places: tl.tensor, inside: tl.tensor,
    ADDS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The values, and `healthy`. It waits for them, and leaves zeros for the next call in this inbox."""
    slots = call.exchange.data.to(tl.pointer_type(tl.int16)) + places
    sources = sums.world if ADDS else tl.full((), 1, tl.int32)
    since_ns = now_ns()
    values, late = _poll(sums, slots, inside, sources, _SOURCES_AT_ONCE if ADDS else 1)
    while healthy & (late < sources):
        if ADDS:
            healthy = keep_waiting_for(call, since_ns, FOR_PARTIAL, late, row)
        else:
            healthy = keep_waiting_for(call, since_ns, FOR_ROWS, row // sums.rows, row)
        values, late = _poll(sums, slots, inside, sources, _SOURCES_AT_ONCE if ADDS else 1)
    for source in range(0, loop_bound(sources)):
        tl.store(slots + sums.rows.to(tl.int64) * source * sums.n_vectors * 8, 0, inside)
    return widen(narrow(values, sums.out.dtype.element_ty)), healthy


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
        values, healthy = _take(call, sums, healthy, row, starts + columns, (rows < end_row) & (columns < n), ADDS)
        squares = finish_step(sums, epilogue, healthy, starts, real, columns, values, squares)
    normalise(sums, epilogue, starts, real, squares, WIDTH)
    return healthy
