"""Values for the options of GEMM + all-reduce that nobody gave."""

from typing import Any

from agg.config.backends import ONE_SHOT, SMS, TWO_SHOT
from agg.config.chunks import ceil_div
from agg.config.links import DEFAULT_LATENCY_US, NVLINK4_BYTES_PER_S
from agg.config.names import ELEMENT_BYTES
from agg.config.problem import Problem
from agg.ops.gemm_rs.defaults import balanced_split
from agg.ops.gemm_rs.sm90_defaults import gemm_rs_sm90_defaults, tiles_us
from agg.ops.sm90_tiles import Tile, candidate_tiles

# What a second shot costs besides the link's latency: a poll, a load and a fence. An estimate.
_SECOND_SHOT_US = 2.0


def rows_needed(algorithm: str, m: int, world: int) -> int:
    """Of a workspace's buffer: every rank's partial product, or one whose rows are padded to divide."""
    return world * (m if algorithm == ONE_SHOT else ceil_div(m, world))


def rows_for_a_sweep(algorithm: str | None, m: int, world: int, sm_count: int) -> int:
    """Enough for `algorithm`, and for whichever the rule gives the baselines."""
    return rows_needed(ONE_SHOT if algorithm == ONE_SHOT or m <= sm_count else TWO_SHOT, m, world)


def sent_bytes(algorithm: str, problem: Problem) -> int:
    """By each rank."""
    (m, n, _), world = problem.shape, problem.world
    return (world - 1) * (m if algorithm == ONE_SHOT else 2 * ceil_div(m, world)) * n * ELEMENT_BYTES


def choose_algorithm(problem: Problem) -> str:
    """One shot while its extra bytes take less time than a second shot, and each row can have an SM."""
    link = problem.link
    bytes_per_us = (link.rate_limited_bytes_per_s or min(link.expected_bytes_per_s, NVLINK4_BYTES_PER_S)) / 1e6
    extra_us = (sent_bytes(ONE_SHOT, problem) - sent_bytes(TWO_SHOT, problem)) / bytes_per_us
    shot_us = (link.latency_us if link.is_rate_limited else DEFAULT_LATENCY_US) + _SECOND_SHOT_US
    return ONE_SHOT if extra_us <= shot_us and problem.shape.m <= problem.device.sm_count else TWO_SHOT


def all_reduce_defaults(problem: Problem, given: dict[str, Any]) -> dict[str, Any]:
    (m, n, _), algorithm = problem.shape, given.get("algorithm") or choose_algorithm(problem)
    rows = rows_needed(algorithm, m, problem.world)
    # With two shots the SMs that reduce pass over the rows three times: to add, to push and to finish them.
    product_rows, passes = (m, 1) if algorithm == ONE_SHOT else (rows, 3)
    moved_bytes = passes * rows * n * ELEMENT_BYTES
    split = balanced_split(problem, given, 1, product_rows, moved_bytes, sent_bytes(algorithm, problem))
    return split | {"algorithm": algorithm}


def all_reduce_sm90_defaults(problem: Problem, given: dict[str, Any]) -> dict[str, Any]:
    """A reduce-scatter's GEMM. All the rows are left to finish after it, so the consumers may rejoin."""
    algorithm = given.get("algorithm") or choose_algorithm(problem)
    if algorithm == ONE_SHOT:
        given = min(candidate_tiles(problem, given), key=lambda tile: _one_shot_us(problem, tile))._asdict() | given
    options = gemm_rs_sm90_defaults(problem, given)
    if options["mechanism"] == SMS:
        # They pass over the rows three times, where a reduce-scatter's do once.
        options["num_comm_sms"] = max(1, min(3 * options["num_comm_sms"], problem.device.sm_count // 2))
    return options | {"rejoin": True, "algorithm": algorithm}


def _one_shot_us(problem: Problem, tile: Tile) -> float:
    """A consumer pushes its own tiles to every rank, so each wave holds it up for about a hop."""
    waves = ceil_div(tile.count(problem), problem.device.sm_count)
    return tiles_us(problem, tile) + waves * DEFAULT_LATENCY_US
