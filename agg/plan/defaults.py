"""Values for the options that nobody gave."""

import math

from agg.plan.device import DeviceSpec
from agg.plan.links import Link
from agg.plan.options import tile_shared_bytes
from agg.plan.shapes import Shape


def default_options(
    shape: Shape, world: int, link: Link, device: DeviceSpec, given: dict[str, int]
) -> dict[str, int]:
    block_m = given.get("block_m", 128)
    block_n = given.get("block_n", 256 if device.arch >= 90 and device.shared_bytes > 200_000 else 128)
    block_k = given.get("block_k", 64)
    stages = [
        s
        for s in range(1, 5)
        if tile_shared_bytes(block_m, block_n, block_k, s, device.arch) <= device.shared_bytes
    ]
    return {
        "num_comm_sms": max(1, math.ceil(device.sm_count / 10), given.get("num_intra_comm_sms", 0)),
        "num_intra_comm_sms": 0,
        "rejoin": True,
        "chunk_kib": 512,
        "block_m": block_m,
        "block_n": block_n,
        "block_k": block_k,
        "group_m": 8,
        "num_stages": max(stages, default=1),
        "num_warps": 8,
    }
