"""One row: check, time, check again. Everything it allocates ends with it."""

import gc
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch

from agg.benchmark.guests.blame import Blame, Turns, barred
from agg.benchmark.guests.visit import Guests, NotingStopwatch
from agg.benchmark.measure.check import Verdict, check_back_to_back, check_impls
from agg.benchmark.measure.energy import measure_energy_mj
from agg.benchmark.measure.environment import identify
from agg.benchmark.measure.fused_trial import FusedTrial
from agg.benchmark.measure.monitor import Monitor
from agg.benchmark.measure.rounds import Calls
from agg.benchmark.measure.stopwatch import Stopwatch, WaitsForDevice
from agg.benchmark.measure.timing import measure
from agg.benchmark.measure.trial import Trial
from agg.benchmark.operators.registry import TRIALS
from agg.benchmark.placements.nvml import NvmlGpu
from agg.benchmark.plan.job import Job, impls_of
from agg.benchmark.plan.memory import routing_bytes
from agg.benchmark.plan.resolve import PlannedRow
from agg.benchmark.records.flags import find_flags
from agg.benchmark.records.planned import planned_record
from agg.benchmark.records.results import Memory, Row
from agg.benchmark.records.trace import Span
from agg.benchmark.sweep.fallback import instead_of
from agg.comm.bootstrap import GivenUp
from agg.comm.fabric import Fabric
from agg.comm.out_of_memory import sharing_lack_of_memory
from agg.config.options import GatherOptions, LaunchOptions
from agg.ops.workspace import Workspace


def run_row(
    job: Job,
    row: PlannedRow,
    fabric: Fabric,
    stopwatch: Stopwatch,
    announce: Callable[[str], None],
    blames: Sequence[Blame] = (),
) -> tuple[Row, list[Span] | None]:
    """The row, and its trace if the job asks for one. Collective.

    A wrong result or a lack of memory gives a failed row; anything that puts the ranks out of step raises.
    """
    held_before = fabric.held_bytes()
    workspace, spans, workspace_bytes = None, None, 0
    turns = Turns(row.id, fabric.rank, job.method.timeout_s)
    try:
        with sharing_lack_of_memory(fabric.bootstrap):
            workspace = TRIALS[job.op].open_workspace(row, fabric.with_link(row.link))
            workspace_bytes = workspace.size_bytes + (
                routing_bytes(job, row.shape, row.routing) if row.routing else 0
            )
            measured, spans = _check_and_time(job, row, workspace, stopwatch, announce, turns, blames)
    except GivenUp as reason:
        measured = {"status": "failed", "error": str(reason)}
    turns.close()
    if workspace:
        workspace.close()
    del workspace
    gc.collect()
    carried_over = None
    if held_before is not None:
        carried_over = (fabric.held_bytes() or 0) - held_before
        torch.cuda.empty_cache()
    memory = Memory(workspace_bytes=workspace_bytes, carried_over_bytes=carried_over)
    record = planned_record(job, row).model_copy(update=measured | {"memory": memory})
    return record.model_copy(update={"flags": find_flags(record) or None}), spans


def _check_and_time(
    job: Job,
    row: PlannedRow,
    workspace: Workspace,
    stopwatch: Stopwatch,
    announce: Callable[[str], None],
    turns: Turns,
    blames: Sequence[Blame],
) -> tuple[dict[str, Any], list[Span] | None]:
    own = impls_of(job.operator)[0]
    announce("compiling")
    trial: Trial = TRIALS[job.op](row, workspace)
    measured: dict[str, Any] = {}
    if instead := instead_of(row, job, trial):
        del trial  # and its operands
        row, trial = instead, TRIALS[job.op](instead, workspace)
        measured = planned_record(job, row).model_dump(include={"options", "option_sources"})
    trial.bind(tuple(name for name in dict.fromkeys((*job.impls, own)) if name not in job.guests))
    guests = Guests(job, trial, turns, barred(blames, row.id))
    spans = None
    announce("checking")
    verdicts = {"before timing": check_impls(trial, own)}
    if not verdicts["before timing"].fault:
        guests.prepare()
        guests.check("before timing")
        announce("timing")
        measured |= _time(job, trial, stopwatch, guests.timed_calls(), turns)
        if job.trace and isinstance(trial, FusedTrial):
            announce("tracing")
            spans = trial.trace(stopwatch)
        announce("checking again")
        guests.check("after timing")
        measured["timings"] = {
            name: its for name, its in measured["timings"].items() if name in trial.impls | guests.calls
        }
        verdicts["after timing"] = check_impls(trial, own)
        if job.method.check_calls:
            verdicts["in back-to-back calls"] = check_back_to_back(trial, job.method.check_calls, job.skewed)
    measured |= {"skipped": trial.skipped | guests.skipped or None, "faults": guests.faults or None}
    return measured | _outcome(row, verdicts, trial), spans


def _time(job: Job, trial: Trial, stopwatch: Stopwatch, guest_calls: Calls, turns: Turns) -> dict[str, Any]:
    fabric, gpu = trial.fabric, NvmlGpu.find(identify(trial.fabric))
    ready = {**trial.impls, **guest_calls}
    calls = {name: ready[name] for name in job.impls if name in ready}
    if not calls:  # all that was asked for cannot run here
        return {"timings": {}}
    monitor = Monitor(gpu)
    if guest_calls:
        stopwatch = NotingStopwatch(stopwatch, turns, guest_calls)
    with monitor.watching(), turns.watched() if guest_calls else nullcontext():
        measured = measure(calls, stopwatch, fabric.bootstrap, job.method, fabric.device.type, monitor)
    timings = dict(measured.timings)
    for name in (name for name in calls if isinstance(calls[name], WaitsForDevice)):
        timings[name] = timings[name].model_copy(update={"includes_host": True})
    # A fixed count leaves no room for the further calls, and ranks on one GPU have no energy of their own.
    if job.energy and job.method.iters is None and not fabric.shares_device:
        for name in (name for name in calls if name in (impls_of(job.operator)[0], "serial")):
            energy_mj = measure_energy_mj(calls[name], timings[name].median_ms, fabric, gpu)
            timings[name] = timings[name].model_copy(update={"energy_mj": energy_mj})
    return {"method": measured.method, "timings": timings, "gpu_states": measured.gpu_states or None}


def _outcome(row: PlannedRow, verdicts: dict[str, Verdict], trial: Trial) -> dict[str, Any]:
    counted, faults = _counts(row, row.options, trial) if row.options else ({}, [])
    faults = [f"{verdict.fault} {when}." for when, verdict in verdicts.items() if verdict.fault] + faults
    worst = max(verdict.rel_error for verdict in verdicts.values())
    return counted | {
        "status": "failed" if faults else "ok",
        "error": faults[0] if faults else None,
        "rel_error": worst if math.isfinite(worst) else None,
    }


def _counts(
    row: PlannedRow, options: LaunchOptions | GatherOptions, trial: Trial
) -> tuple[dict[str, Any], list[str]]:
    """What agg's kernel counted, and where that is not what was planned."""
    fabric, counted = trial.fabric, (asdict(trial.launched()), trial.workspace.put_bytes())
    launched, put_bytes = zip(*fabric.bootstrap.exchange(counted, "count its CTAs"), strict=True)
    roles, least_bytes = options.roles(fabric.nodes), (fabric.nodes - 1) * row.shape.shard_bytes(fabric.world)
    faults = [
        f"rank {rank} launched {counts[name]} {what} instead of {getattr(roles, name)}."
        for rank, counts in enumerate(launched)
        for name, what in (("comm_ctas", "communication CTAs"), ("inter_ctas", "CTAs for other nodes"))
        if counts[name] != getattr(roles, name)
    ]
    faults += [
        f"rank {rank} sent {sent:,} bytes to other nodes instead of {least_bytes:,}."
        for rank, sent in enumerate(put_bytes)
        if sent != least_bytes
    ]
    return {"launched": launched[0], "crossed_bytes": sum(put_bytes) if fabric.nodes > 1 else None}, faults
