"""What even routing gives a rank to do, and the tile that suits it. The host never sees the real routing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agg.config.backends import WARPS
from agg.config.chunks import ceil_div
from agg.config.names import ELEMENT_BYTES
from agg.config.problem import Problem
from agg.config.shape import Shape
from agg.ops import sm90_tiles
from agg.ops.estimate import GROUP_M, Estimate
from agg.ops.tile_choice import Tile, candidate_tiles, tile_options

# About what an H100 streams from its memory, shared evenly among its SMs.
_WEIGHT_BYTES_PER_SM_US = 22_000


@dataclass(frozen=True)
class Load:
    """Of a grouped GEMM in which each expert's weight is `n` rows of `k`."""

    problem: Problem
    n: int
    k: int

    @property
    def rows(self) -> float:
        assert self.problem.experts
        return self.problem.shape.m * self.problem.experts.top_k / self.problem.world

    @property
    def tokens(self) -> float:
        """That reach this rank."""
        assert self.problem.experts
        return self.problem.shape.m * self.problem.experts.ranks_per_token(self.problem.world) / self.problem.world

    @property
    def token_bytes(self) -> int:
        return self.problem.shape.k * ELEMENT_BYTES

    @property
    def link_tokens(self) -> float:
        return self.tokens * (1 - 1 / self.problem.world)

    def gemm_us(self, tile: Tile | sm90_tiles.Tile) -> float:
        """Whole waves of tiles, the first of which share the memory's rate if they are bound by their weights."""
        assert self.problem.experts
        sm_count = self.problem.device.sm_count
        experts = min(self.problem.experts.total // self.problem.world, math.ceil(self.rows))
        mean = self.rows / experts
        # Counts scatter about their mean, so an expert that would just fill its blocks often needs another.
        spread = (-math.sqrt(mean), math.sqrt(mean))
        blocks = sum(max(1, math.ceil((mean + off) / tile.block_m)) for off in spread) / len(spread)
        waves = experts * blocks * ceil_div(self.n, tile.block_n) / sm_count
        later: Callable[[float, float], float] = max
        if isinstance(tile, sm90_tiles.Tile):
            tile_us, later = tile.time_us(self.k * ELEMENT_BYTES), sm90_tiles.later_of
        else:
            tile_us = Estimate(Shape(1, self.n, self.k), 1, sm_count, math.inf, tile.block_m, tile.block_n).tile_us
        stream_us = tile.block_n * self.k * ELEMENT_BYTES / blocks / _WEIGHT_BYTES_PER_SM_US
        full, last = divmod(waves, 1)
        return full * later(tile_us, stream_us) + (later(tile_us, last * stream_us) if last else 0)

    def best_tile(self, given: dict[str, Any]) -> Tile:
        return min(candidate_tiles(self.problem.device, given), key=self.gemm_us)

    def options(self, tile: Tile, comm_sms: float) -> dict[str, Any]:
        count = max(1, min(math.ceil(comm_sms), self.problem.device.sm_count // 2))
        return tile_options(tile, self.problem.device) | {"num_comm_sms": count, "rejoin": True, "group_m": GROUP_M}

    def sm90_options(self, given: dict[str, Any]) -> dict[str, Any]:
        """Spare warps communicate, and the consumers join them for what is left after the last tile."""
        tile = min(sm90_tiles.candidate_tiles(self.problem, given), key=self.gemm_us)
        roles = {"mechanism": WARPS, "num_comm_sms": 0, "rejoin": True}
        return sm90_tiles.tile_options(self.problem, tile) | roles | {"group_m": GROUP_M}
