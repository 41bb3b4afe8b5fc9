"""The default steps of a search on the sm90 back end."""

import itertools
from typing import Any

from agg.config.backends import SM90, SM90_EDGES, SMS, WARPS, sm90_shared_bytes
from agg.config.chunks import ceil_div
from agg.config.names import operand_bytes
from agg.config.option_values import AUTO, OPTION_NAMES, accepted_values
from agg.config.options import LaunchOptions
from agg.config.problem import Problem, fill_options
from agg.config.tiles import most_split_parts

_CHUNKS_KIB = (32, 64, 16, 128, 8, 256)
_STEP_BYTES = (128, 256, 512)
_STAGES = range(3, 9)
_SPLIT_PARTS = range(2, 9)


def _last_wave(problem: Problem, best: LaunchOptions) -> list[dict[str, Any]]:
    """The tiles that do not fill a wave, in equal parts that the idle SMs share."""
    m, n, k = problem.shape
    computing = problem.device.sm_count - (0 if best.rejoin else best.roles().comm_ctas)
    tiles = ceil_div(m, best.block_m) * ceil_div(n, best.block_n) % computing
    most = most_split_parts(best.block_m, best.block_n, problem.shard_bytes)
    return [{"split_tiles": 0, "split_parts": 1}] + [
        {"split_tiles": tiles, "split_parts": parts}
        for parts in _SPLIT_PARTS
        if 0 < tiles * parts <= most and parts <= ceil_div(k, best.block_k)
    ]


def _order(problem: Problem, best: LaunchOptions) -> list[dict[str, Any]]:
    """Around the best, which as a default holds as many row blocks of each rank."""
    heights = (best.group_m * quarters // 4 for quarters in (2, 8, 1, 16))
    return [{"group_m": height} for height in (*heights, 4, 8, 16) if height in accepted_values("group_m")]


def _mechanism(problem: Problem, best: LaunchOptions) -> list[dict[str, Any]]:
    """Spare warps, and splits around the best one or else the default one."""
    count = best.num_comm_sms or fill_options(problem, {"backend": SM90, "mechanism": SMS}).num_comm_sms
    counts = (count, count + 2, count - 2, count + 4, count // 2, 2 * count)
    return [{"mechanism": WARPS, "num_comm_sms": AUTO, "chunk_kib": AUTO}] + [
        {"mechanism": SMS, "num_comm_sms": count, "chunk_kib": chunk_kib}
        for chunk_kib, count in itertools.product(_CHUNKS_KIB, counts)
        if 0 < count < problem.device.sm_count
    ]


def _tiles(problem: Problem, best: LaunchOptions) -> list[dict[str, Any]]:
    """Each with the two deepest pipelines that fit, and otherwise the defaults that suit it."""
    size = operand_bytes(problem.dtype)
    widths = [n for n in SM90_EDGES["block_n"] if not problem.is_fp8 or n <= problem.gemm.widest_exact_fp8_tile]
    fresh = dict.fromkeys(OPTION_NAMES, AUTO) | {"mechanism": best.mechanism}
    changes = []
    for step_bytes, m, n in itertools.product(_STEP_BYTES, SM90_EDGES["block_m"][::-1], widths[::-1]):
        k, room = step_bytes // size, problem.device.shared_bytes
        fitting = [stages for stages in _STAGES if sm90_shared_bytes(m, n, k, stages, size) <= room]
        changes += [
            fresh | {"block_m": m, "block_n": n, "block_k": k, "num_stages": stages} for stages in fitting[-2:]
        ]
    return changes


# Those that need no compiling come first, so that a small budget is spent on runs.
SM90_STEPS = (_last_wave, _order, _mechanism, _tiles, _last_wave, _order, _mechanism)
