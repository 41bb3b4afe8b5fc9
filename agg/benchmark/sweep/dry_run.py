"""What a sweep would run: as a results file for programs, and as an account for a person."""

from collections.abc import Sequence

from agg.benchmark.plan.job import Job, RowRequest
from agg.benchmark.plan.memory import check_memory, rank_needs_bytes
from agg.benchmark.plan.placement import expected_device
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.records.planned import planned_record
from agg.benchmark.records.results import Results
from agg.benchmark.report.grid import ABSENT, Grid, Notes, Part
from agg.benchmark.report.labels import format_size
from agg.benchmark.sweep.tuned import tuned_for
from agg.comm.topology import free_host_bytes
from agg.config.device import DeviceSpec
from agg.errors import BadInput

_HEADINGS = [("row",), ("layer",), ("tokens",), ("memory", "per rank"), ("of",), ("fits",)]


def dry_run(jobs: Sequence[Job]) -> tuple[Results, list[Part]]:
    """A row that does not fit is not refused, since the run may be meant for another machine."""
    devices, host_bytes = [expected_device(job, dry_run=True) for job in jobs], free_host_bytes()
    records = [
        planned_record(job, row)
        for job, device in zip(jobs, devices, strict=True)
        for row in plan_rows(job, device, None, tuned_for(job, device))
    ]
    planned = [(job, row, device) for job, device in zip(jobs, devices, strict=True) for row in job.rows]
    fitting = [_fits(*one, host_bytes) for one in planned]
    lines = [_line(*one, fits) for one, fits in zip(planned, fitting, strict=True)]
    summary = f"{len(lines):,} row{'s' * (len(lines) > 1)} on {devices[0].name}, placement {jobs[0].placement}"
    if copies := sum(row.same_as is not None for _, row, _ in planned):
        summary += f", {copies:,} of them the same as another and not run again"
    largest = format_size(max(rank_needs_bytes(job, row) for job, row, _ in planned))
    verdict = (
        "all fit" if all(fitting) else f"{fitting.count(False):,} would not fit, so the sweep would be refused"
    )
    notes = Notes([f"{summary}.", f"The largest needs {largest} per rank, and {verdict}."])
    environment = {"device": devices[0].name, "sms_per_rank": devices[0].sm_count}
    results = Results(environment=environment, rows=records)
    return results, [Grid(_HEADINGS, lines).without_empty_columns(), notes]


def _fits(job: Job, row: RowRequest, device: DeviceSpec, host_bytes: int) -> bool:
    try:
        check_memory(job, row, device.memory_bytes, host_bytes)
    except BadInput:
        return False
    return True


def _line(job: Job, row: RowRequest, device: DeviceSpec, fits: bool) -> list[str]:
    tokens = str(row.role.tokens or ABSENT)
    if row.role.tokens not in (None, row.shape.m):
        tokens += f", padded to {row.shape.m}"
    sizes = map(format_size, (rank_needs_bytes(job, row), device.memory_bytes))
    return [row.id, row.label or ABSENT, tokens, *sizes, "yes" if fits else "NO"]
