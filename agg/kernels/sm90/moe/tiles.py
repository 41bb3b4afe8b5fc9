"""What both grouped GEMMs do with a tile's rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from agg.kernels.portable.moe.groups import Groups, groups_of
from agg.kernels.portable.moe.tables import Tables
from agg.kernels.sm90.gemm_rs import pushed_layout
from agg.kernels.sm90.pipeline import CONSUMER_ROWS


@gluon.jit
def load_groups(tables: Tables, EXPERT_LANES: gl.constexpr, TILING: gl.constexpr) -> Groups:
    """For a partition of one warp."""
    experts = gl.arange(0, EXPERT_LANES, gl.BlockedLayout([EXPERT_LANES // 32], [32], [1], [0]))
    return groups_of(tables, experts, experts < tables.experts, TILING)


@gluon.jit
def stored_rows(WIDTH: gl.constexpr, CONSUMER: gl.constexpr) -> gl.tensor:
    """A consumer's rows of a tile, as it stores subtiles of this width."""
    return CONSUMER * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, pushed_layout(WIDTH)))


@gluon.jit
def store_rows(
    subtiles: gl.tuple, starts: gl.tensor, real: gl.tensor, vectors: gl.tensor, DTYPE: gl.constexpr
) -> None:
    """Each row that is `real` goes to its address, where there is room for so many 16-byte `vectors`.

    Not by TMA, since the rows lie apart, or else are followed by the next expert's.
    """
    width: gl.constexpr = subtiles[0].shape[1]
    layout: gl.constexpr = pushed_layout(width)
    columns = gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
    places = gl.multiple_of(starts.to(gl.pointer_type(DTYPE)), 16)[:, None] + columns
    for index in gl.static_range(len(subtiles)):
        inside = real[:, None] & (columns < vectors * 8 - index * width)
        gl.store(places + index * width, gl.convert_layout(subtiles[index].to(DTYPE), layout), inside)
