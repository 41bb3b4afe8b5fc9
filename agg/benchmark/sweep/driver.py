"""One rank's part in a sweep: plan every row, then run and save them one by one."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime

import torch

from agg.benchmark.guests.blame import Blame, launcher_will_retry
from agg.benchmark.measure.environment import describe
from agg.benchmark.measure.stopwatch import make_stopwatch
from agg.benchmark.placements.launcher import has_launcher, tell_shape
from agg.benchmark.placements.peak import MaxClock, find_max_clock, peak_tflops
from agg.benchmark.plan.job import Job
from agg.benchmark.plan.resolve import PlannedRow, plan_rows
from agg.benchmark.precompile.ahead import compile_ahead
from agg.benchmark.records.planned import naming, planned_record
from agg.benchmark.records.results import Results, Row
from agg.benchmark.report.console import print_note, print_warning
from agg.benchmark.report.progress import SweepProgress
from agg.benchmark.sweep.order import Order
from agg.benchmark.sweep.output import Ledger
from agg.benchmark.sweep.resume import continued
from agg.benchmark.sweep.row import run_row
from agg.benchmark.sweep.traces import save_trace, trace_path
from agg.benchmark.sweep.tuned import tuned_for
from agg.comm.bootstrap import Bootstrap
from agg.comm.fabric import Fabric
from agg.comm.out_of_memory import is_out_of_memory
from agg.comm.probe import measure_pairs
from agg.comm.topology import free_host_bytes
from agg.config.names import ELEMENT_BYTES, operand_bytes
from agg.config.problem import Winner
from agg.errors import AggError, PeerTimeout, first_line
from agg.files import check_output
from agg.kernels.protocol.instructions import INTERPRETED

# Rank 0 may have a large file to read.
_READING_GRACE_S = 600.0


def run_sweep(order: Order, fabric: Fabric) -> Results | None:
    """Collective. Rank 0 alone writes and reports. Returns None if other workers have a stage to run after it."""
    bootstrap, leads = fabric.bootstrap, fabric.bootstrap.rank == 0
    clock = _max_clock(order, fabric) if leads else None
    plans = [(job, plan_together(job, fabric)) for job in order.stages[order.stage]]
    rows = [row for _, planned in plans for row in planned]
    with ExitStack() as stack:
        stack.callback(gc.unfreeze)  # or Triton's bindings would report leaks on exit
        ledger = _begin(order, fabric, rows, clock, stack)
        passed = set(bootstrap.from_rank_zero(ledger.passed, "resume"))
        plans = [(job, tuple(row for row in planned if row.id not in passed)) for job, planned in plans]
        if fabric.placement == "solo" and not INTERPRETED:
            compile_ahead(plans, fabric.spec, print_note)
        progress = stack.enter_context(SweepProgress(sum(row.id not in passed for row in rows), shown=leads))
        for job, to_run in plans:
            peak = peak_tflops(fabric.spec, clock) if clock and fabric.device.type == "cuda" else None
            peak = peak and peak * ELEMENT_BYTES / operand_bytes(job.dtype)
            if to_run:
                _run_job(job, to_run, _for_world(fabric, job), peak, ledger, progress, order.blames)
        begin_shape(bootstrap, "")
        results = ledger.in_order([row.id for job in order.jobs for row in job.rows])
    return results if order.stage + 1 == len(order.stages) else None


def _for_world(fabric: Fabric, job: Job) -> Fabric:
    """Only emulated peers can change their number. The abort flag stays the one that the worker knows."""
    if job.world == fabric.world:
        return fabric
    other = type(fabric)(fabric.bootstrap, job.world, job.link, fabric.device, fabric.spec)
    other.abort_flag = fabric.abort_flag
    return other


def _run_job(
    job: Job,
    rows: Sequence[PlannedRow],
    fabric: Fabric,
    peak: float | None,
    ledger: Ledger,
    progress: SweepProgress,
    blames: Sequence[Blame],
) -> None:
    stopwatch = make_stopwatch(fabric)

    def record(row: Row) -> None:
        ledger.add(row)
        progress.finish(row)

    for row in rows:
        if row.same_as:
            record(ledger.row(row.same_as, planned_record(job, row)).model_copy(update=naming(row)))
            continue
        begin_shape(fabric.bootstrap, str(row.shape))
        # Each row collects its garbage, and need not walk the libraries and all earlier rows for that.
        gc.freeze()
        try:
            finished, spans = run_row(job, row, fabric, stopwatch, progress.announcer(row.id), blames)
        except (AggError, torch.AcceleratorError) as error:
            if launcher_will_retry():
                raise AggError from None
            reason = explain(error, fabric.bootstrap)
            record(planned_record(job, row).model_copy(update={"status": "failed", "error": reason}))
            raise AggError(f"Shape {row.shape}: {reason}") from None
        if spans and ledger.output and ledger.output.path:
            finished = save_trace(finished, spans, fabric.spec.name, ledger.output.path)
        record(finished.model_copy(update={"peak_tflops": peak}))
    stopwatch.close()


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
        return plan_rows(
            job.measured_as(fabric.link), replace(spec, memory_bytes=memory_bytes), free_host_bytes(), tuned
        )


def _begin(
    order: Order, fabric: Fabric, rows: Sequence[PlannedRow], clock: MaxClock | None, stack: ExitStack
) -> Ledger:
    environment = describe(fabric, order.record_hosts) | order.invocation
    if order.measures_pairs and not fabric.emulates_peers:
        environment["links"] = [
            {"from": peer, "to": rank, **link._asdict()}
            for rank, links in enumerate(measure_pairs(fabric))
            for peer, link in links.items()
        ]
    if clock:
        environment |= {"max_clock_mhz": clock.mhz, "max_clock_source": clock.source}
    results = Results(created=datetime.now(UTC).isoformat(timespec="seconds"), environment=environment, rows=[])
    output, ids = order.output, {row.id for row in rows}
    with fabric.bootstrap.together("check the output", _READING_GRACE_S):
        if fabric.bootstrap.rank:
            return Ledger(results, None, ids)
        if not has_launcher():
            stack.enter_context(output.claimed())
        earlier = output.check(order.jobs, rows, fabric.spec.name)
        if output.path and any(job.trace for job in order.jobs):
            check_output(trace_path(output.path, rows[0].id), overwrite=True)
        if earlier and (order.continues or any(row.status == "ok" for row in earlier.rows)):
            results = continued(earlier, output.path, results, resumes=not order.continues)
    ledger = Ledger(results, output, ids)
    if len(order.stages) > 1:
        print_note(f"World {fabric.world}:")
    if earlier and (ledger.passed() or not order.continues):
        print_note(f"Resuming: {len(ledger.passed())} of {len(rows)} rows are done.")
    return ledger
