"""The tiles that the defaults choose among, and the options that go with each."""

from typing import NamedTuple

from agg.config.device import DeviceSpec
from agg.config.tiles import MAX_TILE_ELEMENTS, tile_shared_bytes


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int


_TILES = (Tile(128, 256, 64), Tile(128, 128, 64), Tile(64, 128, 128), Tile(64, 64, 128))
_MOST_STAGES = 6


def tile_options(tile: Tile, device: DeviceSpec) -> dict[str, int]:
    fitting = (stages for stages in range(1, _MOST_STAGES + 1) if _fits(tile, stages, device))
    warps = 8 if tile.block_m * tile.block_n > MAX_TILE_ELEMENTS // 2 else 4
    return {**tile._asdict(), "num_stages": max(fitting, default=1), "num_warps": warps, "opt_level": 3}


def candidate_tiles(device: DeviceSpec, given: dict[str, int]) -> list[Tile]:
    """If none fits what is given, the smallest, which is then refused with its figures."""
    tiles = [tile._replace(**{name: given[name] for name in Tile._fields if name in given}) for tile in _TILES]
    most = MAX_TILE_ELEMENTS * given.get("num_warps", 8) // 8
    fitting = [
        tile
        for tile in tiles
        if tile.block_m * tile.block_n <= most and _fits(tile, given.get("num_stages", 3), device)
    ]
    return fitting or tiles[-1:]


def _fits(tile: Tile, stages: int, device: DeviceSpec) -> bool:
    return tile_shared_bytes(*tile, stages, device.arch) <= device.shared_bytes
