"""What a routing asks of the busiest rank, whose time is a row's."""

import functools
from typing import NamedTuple

import numpy as np

from agg.benchmark.plan.experts.routing import Routing
from agg.config.experts import NO_EXPERT


class Load(NamedTuple):
    busiest: int  # the rank with most rows; of several, the one with most tokens from its peers
    rows: int  # that it multiplies: one for each token and chosen expert
    link_tokens: int  # that reach it from its peers, each once
    imbalance: float  # its rows over the mean of all ranks
    expert_imbalance: float  # likewise for the busiest expert


def reach(ids: np.ndarray, total: int, world: int) -> np.ndarray:
    """For each token and rank, whether the token chose an expert there."""
    # `NO_EXPERT` floors to -1, the spare column.
    reached = np.zeros((len(ids), world + 1), bool)
    np.put_along_axis(reached, ids // (total // world), True, axis=1)
    return reached[:, :world]


@functools.lru_cache(maxsize=256)
def load_of(routing: Routing, m: int, world: int) -> Load:
    ids, total = routing.ids(m), routing.experts.total
    by_expert = np.bincount(ids[ids != NO_EXPERT], minlength=total)
    by_rank = by_expert.reshape(world, -1).sum(1)
    between = reach(ids, total, world).reshape(world, -1, world).sum(1)
    from_peers = between.sum(0) - between.diagonal()
    busiest = max(range(world), key=lambda rank: (by_rank[rank], from_peers[rank]))
    return Load(
        busiest, int(by_rank[busiest]), int(from_peers[busiest]), _over_mean(by_rank), _over_mean(by_expert)
    )


def _over_mean(counts: np.ndarray) -> float:
    return round(float(counts.max() / counts.mean()), 4) if counts.any() else 1.0


def with_busiest_as(rank: int, routing: Routing, m: int, world: int) -> np.ndarray:
    """The ids with the ranks renumbered in a ring, for a process that runs only one of them."""
    ids, total = routing.ids(m), routing.experts.total
    steps = rank - load_of(routing, m, world).busiest
    moved = np.where(ids == NO_EXPERT, ids, (ids + steps * (total // world)) % total)
    return np.roll(moved, steps * (m // world), axis=0)
