"""The order in which chunks are copied and tiles multiplied."""

import triton.language as tl

from agg.kernels.protocol.instructions import device_function


@device_function
def swizzle(index: tl.tensor, rows: tl.tensor, columns: tl.tensor, group: tl.tensor) -> tl.tuple:
    """The row and column of a grid's `index`th cell, going `group` rows at a time and column by column.

    Tiles that run together then share their operands in L2, and their rows arrive together along K.
    """
    group_start = index // (group * columns) * group
    height = tl.minimum(group, rows - group_start)
    in_group = index - group_start * columns
    return group_start + in_group % height, in_group // height
