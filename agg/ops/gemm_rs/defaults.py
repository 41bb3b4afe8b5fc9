"""Values for the options of GEMM + reduce-scatter that nobody gave."""

import math
from typing import Any

from agg.config.chunks import ceil_div
from agg.config.problem import Problem
from agg.ops.estimate import GROUP_M, Estimate
from agg.ops.tile_choice import candidate_tiles, tile_options

# What one SM pulls and adds beside a GEMM on an H100, a little under the 32 GB/s of its traces.
REDUCE_BYTES_PER_US = 30_000


def scatter_defaults(problem: Problem, given: dict[str, int]) -> dict[str, Any]:
    world, shard_bytes = problem.world, problem.shard_bytes
    return balanced_split(
        problem, given, world, problem.shape.m // world, world * shard_bytes, (world - 1) * shard_bytes
    )


def balanced_split(
    problem: Problem, given: dict[str, int], parts: int, rows: int, reduced_bytes: int, sent_bytes: int
) -> dict[str, Any]:
    """The tile that ends soonest, with as many SMs to reduce as keep up with it or with the link.

    The product is in `parts` of `rows` each.
    """
    shape, world, sm_count = problem.shape, problem.world, problem.device.sm_count
    reduce_sm_us = reduced_bytes / REDUCE_BYTES_PER_US
    link_us = sent_bytes / problem.link.expected_bytes_per_s * 1e6
    plans = {}
    for tile in candidate_tiles(problem.device, given):
        tile_us = Estimate(shape, world, sm_count, math.inf, tile.block_m, tile.block_n).tile_us
        tiles = parts * ceil_div(rows, tile.block_m) * ceil_div(shape.n, tile.block_n)
        even_us = max((tiles * tile_us + reduce_sm_us) / sm_count, link_us)
        count = given.get("num_comm_sms", min(math.ceil(reduce_sm_us / even_us), sm_count // 2))
        plans[tile] = max(ceil_div(tiles, max(1, sm_count - count)) * tile_us, tile_us + link_us), count
    tile = min(plans, key=lambda tile: plans[tile][0])
    chosen = {"num_comm_sms": plans[tile][1], "rejoin": True, "group_m": GROUP_M}
    return tile_options(tile, problem.device) | chosen
