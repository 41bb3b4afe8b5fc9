"""A row goes to the portable back end if this Triton cannot build its Hopper kernel."""

import functools
from dataclasses import replace

from agg.benchmark.measure.fused_trial import FusedTrial
from agg.benchmark.measure.trial import Trial
from agg.benchmark.plan.job import Job
from agg.benchmark.plan.resolve import PlannedRow, plan_rows
from agg.benchmark.report.console import print_warning
from agg.config.backends import SM90
from agg.config.triton_releases import unknown_triton_note
from agg.ops.back_ends import fallback_note, why_not_built

_warn_once = functools.cache(print_warning)


def instead_of(row: PlannedRow, job: Job, trial: Trial) -> PlannedRow | None:
    """None if the row can run as planned. One that asks for sm90 and cannot have it is refused. Collective."""
    fabric, instead = trial.fabric, None
    note = unknown_triton_note(fabric.spec.arch) if fabric.device.type == "cuda" else None
    if (
        isinstance(trial, FusedTrial)
        and trial.options.backend == SM90
        and (fault := why_not_built(functools.partial(trial.fused_call, trial.options), fabric.bootstrap))
    ):
        alone = replace(job, rows=tuple(one for one in job.rows if one.id == row.id), sm90_fault=fault)
        [planned] = plan_rows(replace(alone, link=row.link), fabric.spec, None)
        instead, note = planned, fallback_note(fault)
    if note and fabric.bootstrap.rank == 0:
        _warn_once(note)
    return instead
