"""The part of a record that is known before anything runs."""

from dataclasses import asdict

from agg.plan.job import Job
from agg.plan.resolve import PlannedRow
from agg.records.results import Row, RowMethod


def planned_record(job: Job, row: PlannedRow) -> Row:
    return Row(
        id=row.id,
        label=row.label,
        op=job.op,
        variant=row.variant,
        **row.shape._asdict(),
        dtype=job.dtype,
        world=job.world,
        nodes=row.link.nodes,
        inter_bytes_per_s=row.link.inter_bytes_per_s,
        placement=job.placement,
        link=row.link.name,
        link_bytes_per_s=row.link.paced_bytes_per_s,
        options=asdict(row.options),
        option_sources=row.option_sources,
        method=RowMethod(**asdict(job.method)),
        status="planned",
    )
