"""What both GEMMs do with a tile: a step along K in either layout of the weight, and its epilogue subtiles."""

import triton.language as tl

from agg.kernels.protocol.instructions import accumulate, device_function

# Triton 3.6 lets a TMA store drain in the background only inside a `for` loop, and waits for it at the end.
TILES_PER_DRAIN = tl.constexpr(16)


@device_function
def multiply_step(
    a: tl.tensor, weight: tl.tensor_descriptor, column: tl.tensor, step: tl.tensor, accumulator: tl.tensor,
    TRANSPOSED: tl.constexpr, PROMOTE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A TRANSPOSED weight is stored as K rows of N."""
    if TRANSPOSED:  # noqa: SIM108 (the branches differ in shape)
        b = weight.load([step, column])
    else:
        b = tl.trans(weight.load([column, step]))
    return accumulate(a, b, accumulator, PROMOTE)


@device_function
def subtiles(tile: tl.tensor) -> tl.tuple:
    """A subtile is half a tile: it fits beside the operand pipeline, and can drain while that fills again."""
    height: tl.constexpr = tile.shape[0]
    half: tl.constexpr = tile.shape[1] // 2
    return tl.split(tl.permute(tl.reshape(tile, (height, 2, half)), (0, 2, 1)))


@device_function
def joined(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    height: tl.constexpr = left.shape[0]
    width: tl.constexpr = 2 * left.shape[1]
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (height, width))
