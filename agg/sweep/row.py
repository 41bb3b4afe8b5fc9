"""One row: check, time, check again. Everything it allocates ends with it."""

import gc
import math
import statistics
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from agg.fabric.base import Fabric
from agg.measure.check import Verdict, check_back_to_back, check_impls
from agg.measure.reference import TORCH_DTYPES, empty_operands
from agg.measure.stopwatch import Stopwatch
from agg.measure.timing import measure
from agg.ops.impls import bind_impls
from agg.ops.workspace import Workspace
from agg.plan.job import Job
from agg.plan.resolve import PlannedRow
from agg.records.planned import planned_record
from agg.records.results import Memory, Row, RowMethod, Timing


def run_row(
    job: Job, row: PlannedRow, fabric: Fabric, stopwatch: Stopwatch, announce: Callable[[str], None]
) -> Row:
    """Collective. A wrong result gives a failed row; anything that puts the ranks out of step raises."""
    held_before = fabric.held_bytes()
    with Workspace(fabric, row.shape.m, row.shape.k, TORCH_DTYPES[job.dtype]) as workspace:
        workspace_bytes = workspace.size_bytes
        measured = _check_and_time(job, row, workspace, stopwatch, announce)
    del workspace
    gc.collect()
    carried_over = None
    if held_before is not None:
        carried_over = (fabric.held_bytes() or 0) - held_before
        torch.cuda.empty_cache()
    memory = Memory(workspace_bytes=workspace_bytes, carried_over_bytes=carried_over)
    return planned_record(job, row).model_copy(update=measured | {"memory": memory})


def _check_and_time(
    job: Job, row: PlannedRow, workspace: Workspace, stopwatch: Stopwatch, announce: Callable[[str], None]
) -> dict[str, Any]:
    fabric = workspace.fabric
    operands = empty_operands(row.shape, workspace.dtype, fabric)
    announce("compiling")
    impls, skipped = bind_impls(tuple(dict.fromkeys((*job.impls, "fused"))), operands, workspace, row.options)
    # The fused kernel is checked even when it is not timed, and last, so that `launched` is its count.
    checked = {name: impls[name] for name in impls if name != "fused"} | {"fused": impls["fused"]}
    measured: dict[str, Any] = {"skipped": skipped or None}
    announce("checking")
    verdicts = {"before timing": check_impls(checked, operands, workspace)}
    if not verdicts["before timing"].fault:
        announce("timing")
        calls = {name: impls[name].run for name in job.impls if name in impls}
        samples = measure(calls, stopwatch, fabric.control, job.method, fabric.device.type)
        counts = {"warmup": samples.warmup, "iters": samples.iters}
        measured["method"] = RowMethod(**asdict(job.method) | counts, cache=stopwatch.cache)
        measured["timings"] = {name: _timing(times) for name, times in samples.by_impl_ms.items()}
        announce("checking again")
        verdicts["after timing"] = check_impls(checked, operands, workspace)
        if job.method.check_calls:
            verdict = check_back_to_back(job.method.check_calls, operands, workspace, row.options)
            verdicts["in back-to-back calls"] = verdict
    return measured | _outcome(row, verdicts, workspace)


def _outcome(row: PlannedRow, verdicts: dict[str, Verdict], workspace: Workspace) -> dict[str, Any]:
    launched = workspace.fabric.control.exchange(asdict(workspace.launched()), "count its CTAs")
    faults = [f"{verdict.fault} {when}." for when, verdict in verdicts.items() if verdict.fault]
    faults += [
        f"rank {rank} launched {counts['comm_ctas']} communication CTAs instead of {row.options.comm_ctas}."
        for rank, counts in enumerate(launched)
        if counts["comm_ctas"] != row.options.comm_ctas
    ]
    worst = max(verdict.rel_error for verdict in verdicts.values())
    return {
        "status": "failed" if faults else "ok",
        "error": faults[0] if faults else None,
        "launched": launched[0],
        "rel_error": worst if math.isfinite(worst) else None,
    }


def _timing(times_ms: list[float]) -> Timing:
    """To the nanosecond, which is finer than any timer here."""
    samples_ms = [max(round(time_ms, 6), 1e-6) for time_ms in times_ms]
    return Timing(median_ms=round(statistics.median(samples_ms), 7), samples_ms=samples_ms)
