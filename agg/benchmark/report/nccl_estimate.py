"""What NCCL + cuBLAS would take for a row of `solo`, whose `serial` pays for the link and for nothing else."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from agg.benchmark.plan.nccl_log import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, NcclLog
from agg.benchmark.records.results import Row
from agg.config.links import NVLINK4_BYTES_PER_S
from agg.ops.registry import operator_of

ESTIMATE_HEADING = ("NCCL + cuBLAS", "estimate ms")
_COLLECTIVES = {"gather": ALL_GATHER, "reduce-scatter": REDUCE_SCATTER, "all-reduce": ALL_REDUCE}
_PUBLISHED = "NCCL 2.29.2 on 8 H100s, as published by ai-dynamo/aiconfigurator (commit 095f58a51, Apache-2.0)"
_PUBLISHED_LINK, _PUBLISHED_RANKS = "nvlink4", 8
_PUBLISHED_SIZES_BYTES = (2**10, 2**16, 2**20, 2**22, 2**24)
_PUBLISHED_US = {
    ALL_GATHER: (10.4, 13.1, 17.1, 33.4, 68.9),
    REDUCE_SCATTER: (10.3, 11.7, 14.6, 29.9, 69.7),
    ALL_REDUCE: (15.6, 18.7, 25.4, 50.5, 121.9),
}


class Estimate(NamedTuple):
    ms: float
    source: str


def _collective_of(row: Row) -> str | None:
    if row.placement != "solo" or row.world == 1:
        return None
    # An operator that this version lacks is read as the gather alone.
    operator = operator_of(row.op)
    return _COLLECTIVES.get(operator.collective) if operator.name == row.op else None


def log_for(row: Row, logs: Sequence[NcclLog]) -> NcclLog | None:
    """The first of the row's collective on its number of ranks, or else on an unknown number."""
    alike = [log for log in logs if log.collective == _collective_of(row)]
    return next((log for ranks in (row.world, None) for log in alike if log.ranks == ranks), None)


def estimate_nccl(row: Row, logs: Sequence[NcclLog] = ()) -> Estimate | None:
    """The measured `gemm`, and the collective's time from a log or the published curve."""
    if not (collective := _collective_of(row)) or not (gemm_ms := row.median_ms("gemm")):
        return None
    size_bytes = row.gathered_bytes
    if log := log_for(row, logs):
        sizes, times_us = zip(*log.times_us, strict=True)
        rate = max(*log.rates_bytes_per_s, row.link_bytes_per_s or 0)
        beyond_us = _wire_us(collective, max(0, size_bytes - sizes[-1]), row.world, rate)
        return Estimate(gemm_ms + (float(np.interp(size_bytes, sizes, times_us)) + beyond_us) / 1000, log.path.name)
    if row.link != _PUBLISHED_LINK or row.nodes > 1:
        return None
    overheads_us = [
        time_us - _wire_us(collective, size, _PUBLISHED_RANKS, NVLINK4_BYTES_PER_S)
        for size, time_us in zip(_PUBLISHED_SIZES_BYTES, _PUBLISHED_US[collective], strict=True)
    ]
    overhead_us = float(np.interp(size_bytes, _PUBLISHED_SIZES_BYTES, overheads_us))
    wire_us = _wire_us(collective, size_bytes, row.world, NVLINK4_BYTES_PER_S)
    return Estimate(gemm_ms + (overhead_us + wire_us) / 1000, _PUBLISHED)


def _wire_us(collective: str, size_bytes: int, world: int, bytes_per_s: float) -> float:
    trips = 2 if collective == ALL_REDUCE else 1
    return trips * size_bytes * (world - 1) / world / bytes_per_s * 1e6


def describe_estimates(rows: Iterable[Row], logs: Sequence[NcclLog] = ()) -> list[str]:
    """The sentence that goes wherever these rows' estimates are shown, if they have any."""
    used = dict.fromkeys((estimate.source, row.world) for row in rows if (estimate := estimate_nccl(row, logs)))
    if not used:
        return []
    sources = " or ".join(dict.fromkeys(source for source, _ in used))
    text = f"NCCL + cuBLAS is an estimate, and was not timed: gemm plus the collective's time from {sources}."
    if any(source == _PUBLISHED and world != _PUBLISHED_RANKS for source, world in used):
        text += " Other world sizes get that curve's overhead, which may be too much for fewer ranks."
    return [text]
