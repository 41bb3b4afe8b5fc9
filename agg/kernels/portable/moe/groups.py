"""The tiles of a grouped GEMM. They go expert by expert, so that each weight comes from memory once."""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.portable.moe.tables import Tables
from agg.kernels.protocol.instructions import cdiv, device_function, running_sums, sum_of
from agg.kernels.protocol.tile_order import swizzle

# With fewer row blocks, a group's own pass over the weight costs more than waiting for the peers' rows.
_LEAST_LEAD = tl.constexpr(4)


class Groups(NamedTuple):
    """A lane for each of this rank's experts."""

    experts: tl.tensor
    first_rows: tl.tensor
    rows: tl.tensor
    first_blocks: tl.tensor
    blocks: tl.tensor  # of all experts


class Tile(NamedTuple):
    expert: tl.tensor
    row: tl.tensor
    rows: tl.tensor
    column_block: tl.tensor


@device_function
def load_groups(tables: Tables, healthy: tl.tensor, CONST: tl.constexpr) -> Groups:
    """After an abort they are all empty."""
    experts = tl.arange(0, CONST.expert_lanes)
    return groups_of(tables, experts, experts < tl.where(healthy, tables.experts, 0), CONST)


@device_function
def groups_of(tables: Tables, experts: tl.tensor, present: tl.tensor, CONST: tl.constexpr) -> Groups:
    first_rows = tl.load(tables.offsets + experts, mask=present, other=0, cache_modifier=".cg")
    rows = tl.load(tables.offsets + experts + 1, mask=present, other=0, cache_modifier=".cg") - first_rows
    blocks = cdiv(rows, CONST.block_m)
    return Groups(experts, first_rows, rows, running_sums(blocks, 0) - blocks, sum_of(blocks))


@device_function
def _in_even_groups(
    tile: tl.tensor, blocks: tl.tensor, columns: tl.tensor, group_m: tl.tensor, lead: tl.tensor
) -> tl.tuple:
    """As `swizzle`, after a first group of `lead` blocks. A low last group would wait for its weight's bytes."""
    groups = cdiv(blocks - lead, group_m)
    height, block = (blocks - lead) // groups, tile // columns
    lower_from = lead + (blocks - lead) % groups * (height + 1)
    top = tl.where(block < lead, 0, tl.where(block < lower_from, lead, lower_from))
    height = tl.where(block < lead, lead, tl.where(block < lower_from, height + 1, height))
    row_block, column_block = swizzle(tile - top * columns, blocks - top, columns, height)
    return top + row_block, column_block


@device_function
def locate_tile(
    groups: Groups, tile: tl.tensor, columns: tl.tensor, group_m: tl.tensor, sources: tl.tensor, CONST: tl.constexpr
) -> Tile:
    """Where each row block has this many `columns` of tiles.

    If the rows are still arriving from several `sources`, the first expert starts with a group of the own rank's.
    """
    block = tile // columns
    its = (block >= groups.first_blocks) & (block < groups.first_blocks + cdiv(groups.rows, CONST.block_m))
    expert = sum_of(tl.where(its, groups.experts, 0))
    first_row, rows = sum_of(tl.where(its, groups.first_rows, 0)), sum_of(tl.where(its, groups.rows, 0))
    in_expert = tile - sum_of(tl.where(its, groups.first_blocks, 0)) * columns
    blocks = cdiv(rows, CONST.block_m)
    lead = tl.minimum(blocks // sources, group_m)
    lead = tl.where((first_row == 0) & (lead >= _LEAST_LEAD) & (sources > 1), lead, 0)
    row_block, column_block = _in_even_groups(in_expert, blocks, columns, group_m, lead)
    top = row_block * CONST.block_m
    return Tile(expert, first_row + top, tl.minimum(CONST.block_m, rows - top), column_block)
