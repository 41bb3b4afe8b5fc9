"""A rough model of the fused kernel's time, from which the defaults are chosen.

Its rates were measured on an H100 under sustained load. Only their ratios matter to a choice.
"""

import heapq
from dataclasses import dataclass

from agg.config.chunks import ceil_div
from agg.config.shape import Shape

# One SM's copy rate beside a GEMM, and what each chunk costs it on top.
_PEAK_BYTES_PER_US, _CHUNK_US = 37_000, 5.5
COPY_BYTES_PER_US = 32_000  # with large chunks
# One column of K costs a tile its multiplications, or the loads of its operands if those take longer.
_US_PER_SUM, _US_PER_LOAD = 3.5e-7, 2.1e-5
# Filling the pipeline and storing the result, and more where a tile keeps stopping for its rows.
_TILE_US, _STOPS_US = 4.0, 4.0
# Storing one partial sum of a split tile, and summing the last tile's parts.
_STORE_PART_US, _SUM_PARTS_US = 3.0, 6.0
# Row blocks in a group of tiles, as a rule.
GROUP_M = 8


def copy_bytes_per_us(chunk_kib: int) -> float:
    return 1 / (1 / _PEAK_BYTES_PER_US + _CHUNK_US / (chunk_kib * 1024))


@dataclass(frozen=True)
class Estimate:
    shape: Shape
    world: int
    sm_count: int
    link_bytes_per_us: float  # infinite where there is no link
    block_m: int
    block_n: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.shape.m, self.block_m) * ceil_div(self.shape.n, self.block_n)

    @property
    def own_tiles(self) -> int:
        return self.tiles // self.world

    @property
    def shard_bytes(self) -> int:
        return self.shape.shard_bytes(self.world)

    @property
    def tile_us(self) -> float:
        sums, loads = self.block_m * self.block_n * _US_PER_SUM, (self.block_m + self.block_n) * _US_PER_LOAD
        return self.shape.k * max(sums * (1.1 if self.block_m * self.block_n < 2**15 else 1), loads) + _TILE_US

    @property
    def link_us(self) -> float:
        return self.shape.received_bytes(self.world) / self.link_bytes_per_us

    @property
    def copy_sm_us(self) -> float:
        return self.world * self.shard_bytes / COPY_BYTES_PER_US

    @property
    def copy_share(self) -> float:
        """Of all the SMs' work."""
        return self.copy_sm_us / (self.copy_sm_us + self.tiles * self.tile_us)

    @property
    def busy_us(self) -> float:
        """The time if no SM ever waited for the link."""
        return (self.tiles * (self.tile_us + _STOPS_US) + self.copy_sm_us) / self.sm_count + 0.3 * self.tile_us

    @property
    def follows_link(self) -> bool:
        """Whether tiles spend much of the call catching up with their rows."""
        return self.link_us > 0.8 * self.busy_us

    @property
    def total_us(self) -> float:
        """The larger of two bounds, and more where they are close."""
        tile_us = self.tile_us + _STOPS_US
        shard_us = self.shard_bytes / self.link_bytes_per_us
        # A last tile starts with the last shard, and outlasts it if it is the slower.
        following_us = self.link_us + max(0.0, tile_us - shard_us) + 0.3 * tile_us
        return (self.busy_us**6 + following_us**6) ** (1 / 6)

    def starts_us(self, comm_ctas: int, helpers: int, chunk_kib: int, rejoin: bool, lag: float) -> list[float]:
        """When each SM can start on tiles, if copying takes `lag` times as long as expected."""
        others = self.sm_count - comm_ctas
        helpers = min(helpers, others)
        rate = copy_bytes_per_us(chunk_kib)
        staged_us = lag * self.shard_bytes / COPY_BYTES_PER_US / (comm_ctas + helpers)
        first_rows_us = staged_us + lag * 2 * chunk_kib * 1024 / rate
        pulled_us = staged_us + lag * max(self.link_us, self.shape.received_bytes(self.world) / rate / comm_ctas)
        starts_us = [0.0] * (others - helpers) + [staged_us] * helpers
        # Where shards are short, the first wave's group of rows spans several, which arrive one after another.
        shards = min(ceil_div(GROUP_M * self.block_m * self.world, self.shape.m), max(1, self.world - 1))
        shard_us = (pulled_us - staged_us) / max(1, self.world - 1)
        starts_us[self.own_tiles :] = [
            first_rows_us + tile % shards * shard_us for tile in range(others - self.own_tiles)
        ]
        return starts_us + [pulled_us] * (comm_ctas if rejoin else 0)

    def end_us(self, starts_us: list[float], split_tiles: int, split_parts: int) -> float:
        """When the last tile ends, if each SM takes tiles from its start on and none waits for rows."""
        tile_us = self.tile_us
        # Whole waves are skipped over, up to two waves before the end.
        skipped_us = (sum(starts_us) + (self.tiles - split_tiles) * tile_us) / len(starts_us) - 2 * tile_us
        done = [max(0, int((skipped_us - start_us) / tile_us)) for start_us in starts_us]
        free_us = sorted(start_us + count * tile_us for start_us, count in zip(starts_us, done, strict=True))
        work = [tile_us] * (self.tiles - split_tiles - sum(done))
        for length in range(split_parts, 0, -1):
            share = 2 * length / (split_parts * (split_parts + 1))
            work += [(tile_us - _TILE_US) * share + _TILE_US + _STORE_PART_US] * split_tiles
        for item_us in work:
            heapq.heapreplace(free_us, free_us[0] + item_us)
        return max(free_us) + (_SUM_PARTS_US if split_tiles else 0)
