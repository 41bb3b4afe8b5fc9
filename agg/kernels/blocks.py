"""Copying a block of rows and columns, with many loads in flight."""

import triton.language as tl

from agg.kernels.bulk import bulk_copy
from agg.kernels.instructions import cdiv, device_function, loop_bound
from agg.plan import chunks

# The portable copy moves this many rows, and bytes of each, at a time.
STEP_ROWS = tl.constexpr(chunks.STEP_ROWS)
STEP_BYTES = tl.constexpr(chunks.STEP_BYTES)
# Narrower runs cost the bulk engine more in instructions than it saves.
_FEWEST_BULK_VECTORS = tl.constexpr(32)


@device_function
def copy_elements(
    reads: tl.tensor,
    writes: tl.tensor,
    pitch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    STEP_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`reads` and `writes` point to the first STEP_ROWS rows; any further ones follow `pitch` elements apart."""
    column_steps = cdiv(columns, STEP_COLUMNS)
    for step in tl.range(0, loop_bound(cdiv(rows, STEP_ROWS) * column_steps), num_stages=STAGES):
        row = step // column_steps * STEP_ROWS
        across = step % column_steps * STEP_COLUMNS + tl.arange(0, STEP_COLUMNS)
        inside = (row + tl.arange(0, STEP_ROWS) < rows)[:, None] & (across < columns)[None, :]
        offsets = (row * pitch + across)[None, :]
        values = tl.load(reads[:, None] + offsets, mask=inside, cache_modifier=".cg")
        tl.store(writes[:, None] + offsets, values, mask=inside)


@device_function
def copy_block(
    source: tl.tensor,
    target: tl.tensor,
    row_vectors: tl.tensor,
    rows: tl.tensor,
    vectors: tl.tensor,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Copy `rows` by `vectors` between two addresses. A vector is 16 bytes, and a row `row_vectors` long."""
    pitch = row_vectors.to(tl.int64)
    portable = tl.full((), True, tl.int1)
    if TMA:
        portable = vectors < _FEWEST_BULK_VECTORS
        if not portable:
            # Borrows the portable copy's buffers.
            bulk_copy(source, target, pitch * 16, rows, vectors * 16, (STAGES - 1) * STEP_ROWS * STEP_BYTES)
    if portable:
        starts = tl.arange(0, STEP_ROWS) * pitch * 4
        reads = tl.multiple_of(source.to(tl.pointer_type(tl.int32)), 16) + starts
        writes = tl.multiple_of(target.to(tl.pointer_type(tl.int32)), 16) + starts
        copy_elements(reads, writes, pitch * 4, rows, vectors * 4, STEP_BYTES // 4, STAGES)
