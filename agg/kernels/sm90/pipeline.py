"""The GEMM that every operator shares. A loader warp fills stages of shared memory, and consumers multiply them.

A consumer is a warp group, and has 64 rows of each tile.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from agg.kernels.sm90.channel import allocate_barriers, arrive, init_barriers
from agg.kernels.sm90.instructions import tma_load

CONSUMER_ROWS = gl.constexpr(64)
BAND_ROWS = gl.constexpr(16)
# With exact FP8 sums, the registers hold a tile and a second accumulator only this wide.
_PROMOTED_COLUMNS = gl.constexpr(128)
SUBTILE_COLUMNS = gl.constexpr(64)


class Tiling(NamedTuple):
    """Compile-time constants."""

    block_m: int
    block_n: int
    block_k: int
    stages: int
    transposed: bool  # the weight is stored as K rows of N
    promotes: bool  # FP8: each step's sum is added in fp32, and not by the tensor cores
    whole_ctas: bool  # some CTAs communicate with all their warps, and the others with none
    consumer_registers: int
    spare_registers: int
    vectors: int  # 16-byte loads that a communicating thread has in flight
    sources: int  # in a reduce, those loads are of this many ranks: a power of two
    transposed_out: bool = False  # a gather's product is stored as N rows of M
    inbox: bool = False  # a reduce-scatter's partial sums land in one, and have no flags
    shots: int = 0  # of an all-reduce
    step_strips: int = 0  # in an all-reduce, a warp finishes this many strips of a row at once


class Pipeline(NamedTuple):
    a: gl.shared_memory_descriptor
    weight: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def allocate_pipeline(a: tma.tensor_descriptor, weight: tma.tensor_descriptor, TILING: gl.constexpr) -> Pipeline:
    return Pipeline(
        gl.allocate_shared_memory(a.dtype, [TILING.stages, a.block_shape[0], a.block_shape[1]], a.layout),
        gl.allocate_shared_memory(
            a.dtype, [TILING.stages, weight.block_shape[0], weight.block_shape[1]], weight.layout
        ),
        allocate_barriers(TILING.stages),
        allocate_barriers(TILING.stages),
    )


@gluon.jit
def init_pipeline(pipeline: Pipeline, TILING: gl.constexpr) -> None:
    """TMA arrives through another proxy."""
    init_barriers(pipeline.full, 1)
    init_barriers(pipeline.empty, TILING.block_m // CONSUMER_ROWS)
    fence_async_shared()


@gluon.jit
def next_stage(cursor: gl.tuple, TILING: gl.constexpr) -> gl.tuple:
    """A cursor is a stage, and the parity of the times that the stages have come round."""
    wraps = cursor[0] == TILING.stages - 1
    return gl.where(wraps, 0, cursor[0] + 1), cursor[1] ^ wraps.to(gl.int32)


@gluon.jit
def bands_of(rows: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """That are loaded of a tile with so many real rows. The rest of a stage holds anything, and so do its sums.

    TMA is several times slower past the end of a matrix than within it, so a short tile comes band by band.
    """
    return gl.minimum(gl.cdiv(rows, BAND_ROWS), TILING.block_m // BAND_ROWS)


@gluon.jit
def open_stage(pipeline: Pipeline, cursor: gl.tuple, bands: gl.tensor, TILING: gl.constexpr) -> None:
    """It is full once it has the weight, and these `bands` of A."""
    row_bytes: gl.constexpr = TILING.block_k * pipeline.a.dtype.primitive_bitwidth // 8
    full = pipeline.full.index(cursor[0])
    mbarrier.wait(pipeline.empty.index(cursor[0]), cursor[1] ^ 1)
    if bands == TILING.block_m // BAND_ROWS:
        mbarrier.expect(full, row_bytes * (TILING.block_m + TILING.block_n))
    else:
        for count in gl.static_range(1, TILING.block_m // BAND_ROWS):
            mbarrier.expect(full, row_bytes * (count * BAND_ROWS + TILING.block_n), bands == count)


@gluon.jit
def load_weight(
    pipeline: Pipeline, cursor: gl.tuple, weight: tma.tensor_descriptor, column: gl.tensor, step: gl.tensor,
    bands: gl.tensor, TILING: gl.constexpr,
) -> None:  # fmt: skip
    """Into a stage that it opens."""
    full, depth = pipeline.full.index(cursor[0]), step * TILING.block_k
    open_stage(pipeline, cursor, bands, TILING)
    if TILING.transposed:
        tma_load(weight, [depth, column], full, pipeline.weight.index(cursor[0]))
    else:
        tma_load(weight, [column, depth], full, pipeline.weight.index(cursor[0]))


@gluon.jit
def load_whole_rows(
    pipeline: Pipeline, cursor: gl.tuple, a: tma.tensor_descriptor, row: gl.tensor, step: gl.tensor,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    tma_load(a, [row, step * TILING.block_k], pipeline.full.index(cursor[0]), pipeline.a.index(cursor[0]))


@gluon.jit
def load_rows(
    pipeline: Pipeline, cursor: gl.tuple, a: tma.tensor_descriptor, a_bands: tma.tensor_descriptor, row: gl.tensor,
    step: gl.tensor, bands: gl.tensor, TILING: gl.constexpr,
) -> None:  # fmt: skip
    if bands == TILING.block_m // BAND_ROWS:
        load_whole_rows(pipeline, cursor, a, row, step, TILING)
    else:
        full, stage = pipeline.full.index(cursor[0]), pipeline.a.index(cursor[0])
        for band in gl.static_range(TILING.block_m // BAND_ROWS - 1):
            if band < bands:
                corner = [row + band * BAND_ROWS, step * TILING.block_k]
                tma_load(a_bands, corner, full, stage.slice(band * BAND_ROWS, BAND_ROWS))


@gluon.constexpr_function
def accumulator_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 256 // bits])


@gluon.jit
def _operands(pipeline: Pipeline, cursor: gl.tuple, CONSUMER: gl.constexpr) -> gl.tuple:
    mbarrier.wait(pipeline.full.index(cursor[0]), cursor[1])
    a = pipeline.a.index(cursor[0]).slice(CONSUMER * CONSUMER_ROWS, CONSUMER_ROWS)
    return a, pipeline.weight.index(cursor[0])


@gluon.jit
def _sum_in_tensor_cores(
    pipeline: Pipeline, cursor: gl.tuple, steps: gl.tensor, CONSUMER: gl.constexpr, TILING: gl.constexpr
) -> gl.tuple:
    """One step is always in flight, so each stage is released a step late."""
    layout: gl.constexpr = accumulator_layout(TILING.block_n, pipeline.a.dtype.primitive_bitwidth)
    accumulator = gl.zeros((CONSUMER_ROWS, TILING.block_n), gl.float32, layout)
    # Not cursor[0]: Triton would then see no change in the loop's first turn, and not carry it.
    previous = gl.to_tensor(0)
    for step in range(steps):
        a, weight = _operands(pipeline, cursor, CONSUMER)
        if TILING.transposed:
            begun = warpgroup_mma(a, weight, accumulator, is_async=True)
        else:
            begun = warpgroup_mma(a, weight.permute((1, 0)), accumulator, is_async=True)
        accumulator = warpgroup_mma_wait(1, deps=[begun])
        arrive(pipeline.empty.index(previous), step > 0)
        previous, cursor = cursor[0], next_stage(cursor, TILING)
    accumulator = warpgroup_mma_wait(0, deps=[accumulator])
    arrive(pipeline.empty.index(previous), steps > 0)
    return (accumulator,), cursor


@gluon.jit
def _sum_in_fp32(
    pipeline: Pipeline, cursor: gl.tuple, steps: gl.tensor, CONSUMER: gl.constexpr, TILING: gl.constexpr
) -> gl.tuple:
    """The tensor cores sum FP8 in about 14 bits. While one consumer adds a step's sum, the other has them."""
    width: gl.constexpr = min(TILING.block_n, _PROMOTED_COLUMNS)
    count: gl.constexpr = TILING.block_n // width
    part = gl.zeros((CONSUMER_ROWS, width), gl.float32, accumulator_layout(width, 8))
    accumulators = (part,) * count
    for _ in range(steps):
        a, weight = _operands(pipeline, cursor, CONSUMER)
        added: gl.tuple = ()
        for index in gl.static_range(count):
            columns = weight.slice(index * width, width).permute((1, 0))
            part = warpgroup_mma_wait(0, deps=[warpgroup_mma(a, columns, part, use_acc=False, is_async=True)])
            if index == count - 1:
                arrive(pipeline.empty.index(cursor[0]))
            added += (accumulators[index] + part,)
        accumulators, cursor = added, next_stage(cursor, TILING)
    return accumulators, cursor


@gluon.jit
def _halved(parts: gl.tuple) -> gl.tuple:
    halves: gl.tuple = ()
    for index in gl.static_range(len(parts)):
        if parts[index].shape[1] > SUBTILE_COLUMNS:
            left, right = gl.split(
                parts[index].reshape(CONSUMER_ROWS, 2, parts[index].shape[1] // 2).permute(0, 2, 1)
            )
            halves += (left, right)
        else:
            halves += (parts[index],)
    return halves


@gluon.jit
def multiply_tile(
    pipeline: Pipeline, cursor: gl.tuple, steps: gl.tensor, CONSUMER: gl.constexpr, TILING: gl.constexpr
) -> gl.tuple:
    """A consumer's rows of a tile, as epilogue subtiles from left to right, and the cursor after them."""
    if TILING.promotes:
        accumulators, cursor = _sum_in_fp32(pipeline, cursor, steps, CONSUMER, TILING)
    else:
        accumulators, cursor = _sum_in_tensor_cores(pipeline, cursor, steps, CONSUMER, TILING)
    parts = _halved(_halved(accumulators))
    subtiles: gl.tuple = ()
    for index in gl.static_range(len(parts)):
        subtiles += (gl.convert_layout(parts[index], accumulator_layout(parts[index].shape[1], 16), True),)
    return subtiles, cursor


@gluon.jit
def multiply_rows(
    pipeline: Pipeline, cursor: gl.tuple, steps: gl.tensor, rows: gl.tensor, CONSUMER: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """As `multiply_tile`, but a consumer with none of the tile's real `rows` leaves the tensor cores to the other.

    It goes by the loops' counts, since after a branch ptxas would keep the cursor off the uniform registers.
    """
    if CONSUMER > 0:
        skipped = gl.where(rows > CONSUMER * CONSUMER_ROWS, 0, steps)
        for _ in range(skipped):
            mbarrier.wait(pipeline.full.index(cursor[0]), cursor[1])
            arrive(pipeline.empty.index(cursor[0]))
            cursor = next_stage(cursor, TILING)
        steps -= skipped
    return multiply_tile(pipeline, cursor, steps, CONSUMER, TILING)
