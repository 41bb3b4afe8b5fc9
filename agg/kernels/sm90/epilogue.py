"""What a consumer does with its subtiles before they leave: scaling, poisoning, and joining a split-K tile."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from agg.kernels.protocol.exchange import PARTS_STORED, Exchange
from agg.kernels.sm90.instructions import barrier, tma_store

# Of partial sums, this many columns' loads are in flight together.
_LOADED_COLUMNS = gl.constexpr(256)


class TileScales(NamedTuple):
    """FP8's, in float32. A stride of 0 is a scale per tensor."""

    a: gl.tensor
    a_stride: gl.tensor
    weight: gl.tensor
    weight_stride: gl.tensor


class SplitK(NamedTuple):
    """The last tiles each have `parts` CTAs, which take the steps along K in turn and so all follow the link."""

    parts: gl.tensor
    sums: gl.tensor  # float32: room for every part


@gluon.jit
def rows_of(subtile: gl.tensor) -> gl.tensor:
    return gl.arange(0, subtile.shape[0], gl.SliceLayout(1, subtile.type.layout))


@gluon.jit
def columns_of(subtile: gl.tensor) -> gl.tensor:
    return gl.arange(0, subtile.shape[1], gl.SliceLayout(0, subtile.type.layout))


@gluon.jit
def scaled(subtiles: gl.tuple, by_row: gl.tensor, scales: TileScales, column: gl.tensor, n: gl.tensor) -> gl.tuple:
    results: gl.tuple = ()
    for index in gl.static_range(len(subtiles)):
        columns = gl.minimum(column + index * subtiles[0].shape[1] + columns_of(subtiles[0]), n - 1)
        by_column = gl.load(scales.weight + columns * scales.weight_stride)
        results += (subtiles[index] * by_column[None, :] * by_row[:, None],)
    return results


@gluon.jit
def poisoned(subtiles: gl.tuple, healthy: gl.tensor) -> gl.tuple:
    results: gl.tuple = ()
    for index in gl.static_range(len(subtiles)):
        results += (gl.where(healthy, subtiles[index], float("nan")),)
    return results


@gluon.jit
def _in_register_order(subtile: gl.tensor) -> gl.tensor:
    """Flat, so that a thread stores 16 bytes at a time and a warp one run of memory. No data moves."""
    by_bits = subtile.reshape(4, 2, 8, subtile.shape[1] // 8, 4, 2)
    return by_bits.permute(3, 0, 2, 4, 1, 5).reshape(subtile.numel)


@gluon.jit
def _as_subtile(flat: gl.tensor, like: gl.tensor) -> gl.tensor:
    by_bits = flat.reshape(like.shape[1] // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5)
    return gl.convert_layout(by_bits.reshape(like.shape[0], like.shape[1]), like.type.layout, True)


@gluon.jit
def _part_places(split: SplitK, flat: gl.tensor, slot: gl.tensor) -> gl.tensor:
    return split.sums + slot * flat.shape[0] + gl.arange(0, flat.shape[0], flat.type.layout)


@gluon.jit
def store_part(
    exchange: Exchange, split: SplitK, subtiles: gl.tuple, strip: gl.tensor, part: gl.tensor
) -> gl.tensor:
    """A strip is a consumer's rows of a split tile. True for its last part, which has then acquired the others."""
    for index in gl.static_range(len(subtiles)):
        flat = _in_register_order(subtiles[index])
        gl.store(_part_places(split, flat, (strip * len(subtiles) + index) * split.parts + part), flat)
    barrier()
    counter = exchange.state + PARTS_STORED + strip
    is_last = gl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == split.parts - 1
    gl.store(counter, 0, is_last)
    return is_last


@gluon.jit
def add_parts(split: SplitK, like: gl.tensor, subtile: gl.tensor) -> gl.tensor:
    """In the parts' order, whichever came last, so the result repeats bit for bit."""
    accumulator = gl.zeros_like(_in_register_order(like))
    at_once: gl.constexpr = _LOADED_COLUMNS // like.shape[1]
    for first in range(0, split.parts, at_once):
        parts: gl.tuple = ()
        for index in gl.static_range(at_once):
            places = _part_places(split, accumulator, subtile * split.parts + first + index)
            parts += (gl.load(places, first + index < split.parts, 0.0, cache_modifier=".cg"),)
        for index in gl.static_range(at_once):
            accumulator += parts[index]
    return _as_subtile(accumulator, like)


@gluon.jit
def store_subtile(
    out: tma.tensor_descriptor, staging: gl.shared_memory_descriptor, subtile: gl.tensor,
    row: gl.tensor, column: gl.tensor, index: gl.tensor, TRANSPOSED: gl.constexpr,
) -> None:  # fmt: skip
    """The `index`th of a tile that starts at `column`. Subtiles take the staging buffers in turn."""
    buffer = staging.index(index % staging.shape[0])
    tma.store_wait(staging.shape[0] - 1)
    barrier()
    buffer.store(subtile.to(out.dtype).permute(1, 0) if TRANSPOSED else subtile.to(out.dtype))
    fence_async_shared()
    barrier()
    column += index * subtile.shape[1]
    tma_store(out, [column, row] if TRANSPOSED else [row, column], buffer)
