"""One rank's part in a sweep: plan every row, then run and save them one by one."""

from dataclasses import replace
from datetime import UTC, datetime

import torch

from agg.errors import AggError
from agg.fabric.base import Fabric
from agg.fabric.probe import free_host_bytes
from agg.files import check_output
from agg.measure.environment import describe
from agg.measure.stopwatch import make_stopwatch
from agg.plan.resolve import PlannedRow, plan_rows
from agg.records import store
from agg.records.planned import planned_record
from agg.records.results import Results, Row
from agg.report.progress import SweepProgress
from agg.sweep.order import Order
from agg.sweep.row import run_row
from agg.sweep.traces import save_trace, trace_path


def run_sweep(order: Order, fabric: Fabric) -> Results:
    """Collective. Rank 0 alone writes and reports."""
    job, control = order.job, fabric.control
    rows = _plan(order, fabric)
    leads = control.rank == 0
    results = Results(
        created=datetime.now(UTC).isoformat(timespec="seconds"), environment=describe(fabric), rows=[]
    )
    stopwatch = make_stopwatch(fabric)

    def record(row: Row) -> None:
        results.rows.append(row)
        if leads:
            store.save(results, order.out, overwrite=order.overwrite or len(results.rows) > 1)
            progress.finish(row)

    with SweepProgress(len(rows), shown=leads) as progress:
        for row in rows:
            try:
                finished, spans = run_row(job, row, fabric, stopwatch, progress.announcer(row.shape))
            except (AggError, torch.OutOfMemoryError) as error:
                reason = str(error) if isinstance(error, AggError) else f"Rank {control.rank} ran out of memory."
                record(planned_record(job, row).model_copy(update={"status": "failed", "error": reason}))
                raise AggError(f"Shape {row.shape}: {reason}") from None
            if spans and leads:
                finished = save_trace(finished, spans, fabric.spec.name, order.out)
            record(finished)
    stopwatch.close()
    return results


def _plan(order: Order, fabric: Fabric) -> tuple[PlannedRow, ...]:
    """Every rank plans from the same facts, so all get the same options or the same refusal."""
    control, spec = fabric.control, fabric.spec
    control.require_same({"the model": spec.name, "the SM count": spec.sm_count}, "devices")
    memory_bytes = min(control.exchange(spec.memory_bytes, "measure its memory"))
    with control.together("plan the sweep"):
        rows = plan_rows(order.job, replace(spec, memory_bytes=memory_bytes), free_host_bytes())
        if order.job.trace and control.rank == 0:
            check_output(trace_path(order.out, rows[0].id), overwrite=True)
    return rows
