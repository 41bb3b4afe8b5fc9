"""One rank's part in a sweep: plan every row, then run and save them one by one."""

from dataclasses import replace
from datetime import UTC, datetime

import torch

from agg.benchmark.measure.environment import describe
from agg.benchmark.measure.stopwatch import make_stopwatch
from agg.benchmark.placements.launcher import tell_shape
from agg.benchmark.placements.peak import MaxClock, find_max_clock, peak_tflops
from agg.benchmark.plan.job import Job
from agg.benchmark.plan.resolve import PlannedRow, plan_rows
from agg.benchmark.records.planned import planned_record
from agg.benchmark.records.results import Results, Row
from agg.benchmark.report.console import print_note, print_warning
from agg.benchmark.report.progress import SweepProgress
from agg.benchmark.sweep.order import Order
from agg.benchmark.sweep.resume import continued
from agg.benchmark.sweep.row import run_row
from agg.benchmark.sweep.traces import save_trace, trace_path
from agg.benchmark.sweep.tuned import tuned_for
from agg.comm.bootstrap import Bootstrap
from agg.comm.fabric import Fabric
from agg.comm.out_of_memory import is_out_of_memory
from agg.comm.topology import free_host_bytes
from agg.config.names import ELEMENT_BYTES, operand_bytes
from agg.config.problem import Winner
from agg.errors import AggError, PeerTimeout, first_line
from agg.files import check_output


def run_sweep(order: Order, fabric: Fabric) -> Results:
    """Collective. Rank 0 alone writes and reports, and only its results hold the rows of a resumed file."""
    job, bootstrap, output = order.job, fabric.bootstrap, order.output
    leads = bootstrap.rank == 0
    clock = _max_clock(order, fabric) if leads else None
    peak = peak_tflops(fabric.spec, clock) if clock and fabric.device.type == "cuda" else None
    peak = peak and peak * ELEMENT_BYTES / operand_bytes(job.dtype)
    rows = plan_together(job, fabric)
    results, resumed = _begin(order, fabric, rows, clock)
    passed = set(bootstrap.from_rank_zero(lambda: [row.id for row in results.rows if row.status == "ok"], "resume"))
    if leads and resumed:
        print_note(f"Resuming: {len(passed)} of {len(rows)} rows are done.")
    records = {row.id: row for row in results.rows}
    stopwatch = make_stopwatch(fabric)

    def record(row: Row) -> None:
        first = not records and not resumed
        records[row.id] = row
        results.rows[:] = [records[planned.id] for planned in rows if planned.id in records]
        if leads:
            output.save(results, first)
            progress.finish(row)

    with SweepProgress(len(rows) - len(passed), shown=leads) as progress:
        for row in (row for row in rows if row.id not in passed):
            begin_shape(bootstrap, str(row.shape))
            try:
                finished, spans = run_row(job, row, fabric, stopwatch, progress.announcer(row.shape))
            except (AggError, torch.AcceleratorError) as error:
                reason = explain(error, bootstrap)
                record(planned_record(job, row).model_copy(update={"status": "failed", "error": reason}))
                raise AggError(f"Shape {row.shape}: {reason}") from None
            if spans and leads and output.path:
                finished = save_trace(finished, spans, fabric.spec.name, output.path)
            record(finished.model_copy(update={"peak_tflops": peak}))
    begin_shape(bootstrap, "")
    stopwatch.close()
    return results


def begin_shape(bootstrap: Bootstrap, shape: str) -> None:
    bootstrap.shape = shape
    tell_shape(shape)


def explain(error: Exception, bootstrap: Bootstrap) -> str:
    """Why the ranks cannot go on."""
    if isinstance(error, AggError):
        return str(error) + (bootstrap.blame() if isinstance(error, PeerTimeout) else "")
    what = "ran out of memory" if is_out_of_memory(error) else f"failed with {first_line(error)}"
    return f"Rank {bootstrap.rank} {what}."


def _max_clock(order: Order, fabric: Fabric) -> MaxClock | None:
    """Under the user's own torchrun no launcher has looked for it, and nobody can be asked."""
    if order.max_clock or fabric.device.type != "cuda":
        return order.max_clock
    clock = find_max_clock(fabric.device.index)
    if clock is None:
        print_warning("The GPU's maximum clock is unknown, so no share of peak is shown. Give --max-clock-mhz.")
    return clock


def plan_together(job: Job, fabric: Fabric) -> tuple[PlannedRow, ...]:
    """Every rank plans from the same facts, so all get the same options or the same refusal."""
    bootstrap, spec = fabric.bootstrap, fabric.spec
    bootstrap.require_same_device(spec)
    memory_bytes = min(bootstrap.exchange(spec.memory_bytes, "measure its memory"))
    found = bootstrap.from_rank_zero(lambda: tuned_for(job, spec), "read the tuning cache")
    tuned = {shape: Winner(*winner) for shape, winner in found.items()}
    with bootstrap.together("plan the sweep"):
        return plan_rows(job, replace(spec, memory_bytes=memory_bytes), free_host_bytes(), tuned)


def _begin(
    order: Order, fabric: Fabric, rows: tuple[PlannedRow, ...], clock: MaxClock | None
) -> tuple[Results, bool]:
    """The results so far, and whether they are from a file that is being resumed."""
    environment = describe(fabric, order.record_hosts) | order.invocation
    if clock:
        environment |= {"max_clock_mhz": clock.mhz, "max_clock_source": clock.source}
    results = Results(created=datetime.now(UTC).isoformat(timespec="seconds"), environment=environment, rows=[])
    earlier, path = None, order.output.path
    with fabric.bootstrap.together("check the output"):
        if fabric.bootstrap.rank == 0:
            earlier = order.output.check(order.job, rows, fabric.spec.name)
            if order.job.trace and path:
                check_output(trace_path(path, rows[0].id), overwrite=True)
            if earlier and any(row.status == "ok" for row in earlier.rows):
                results = continued(earlier, path, results)
    return results, earlier is not None
