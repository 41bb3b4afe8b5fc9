"""Split-K: the last tiles are split along K, so that the last wave keeps every SM busy."""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.protocol.instructions import cdiv, device_function, loop_bound

# A split-K tile is summed in this many strips, each a piece of work for a CTA that would otherwise be idle.
STRIPS = tl.constexpr(4)


class SplitK(NamedTuple):
    tiles: tl.tensor  # how many of the last tiles are split
    parts: tl.tensor  # into how many parts each
    taper: tl.tensor  # 0 or 1
    accumulators: tl.tensor  # float32: room for every part


@device_function
def part_start(split_k: SplitK, part: tl.tensor, k: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Tapered parts shrink as 4 : 3 : 2 : 1, so the work that is claimed last leaves the least time idle."""
    steps, left = cdiv(k, BLOCK_K), split_k.parts - part
    steps_left = steps.to(tl.int64) * left * tl.where(split_k.taper != 0, left + 1, split_k.parts + 1)
    steps_left //= split_k.parts * (split_k.parts + 1)
    return (steps - steps_left.to(tl.int32)) * BLOCK_K


@device_function
def store_part(split_k: SplitK, split_tile: tl.tensor, part: tl.tensor, accumulator: tl.tensor) -> None:
    height: tl.constexpr = accumulator.shape[0]
    width: tl.constexpr = accumulator.shape[1]
    first_row = (split_tile * split_k.parts + part) * height
    tl.store(
        split_k.accumulators + (first_row + tl.arange(0, height))[:, None] * width + tl.arange(0, width)[None, :],
        accumulator,
    )


@device_function
def add_parts(
    split_k: SplitK, split_tile: tl.tensor, top: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """A strip of a tile, from its row `top`. Summed in the parts' order, so the result repeats bit for bit."""
    strip = (top + tl.arange(0, BLOCK_M // STRIPS))[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    accumulator = tl.full(strip.shape, 0, tl.float32)
    size: tl.constexpr = BLOCK_M * BLOCK_N
    end = (split_tile + 1) * split_k.parts * size
    # Several loads in flight at once.
    for first in range(0, loop_bound(split_k.parts), 4):
        for step in tl.static_range(4):
            places = (split_tile * split_k.parts + first + step) * size + strip
            accumulator += tl.load(split_k.accumulators + places, mask=places < end, other=0, cache_modifier=".cg")
    return accumulator
