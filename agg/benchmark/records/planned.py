"""The part of a record that is known before anything runs."""

from dataclasses import asdict
from typing import Any

from agg.benchmark.plan.job import Job, RowRequest
from agg.benchmark.plan.resolve import PlannedRow
from agg.benchmark.records.results import Row, RowMethod
from agg.config.options import as_stored


def naming(row: PlannedRow | RowRequest) -> dict[str, Any]:
    """The fields in which rows that do the same work differ."""
    return {"id": row.id, "label": row.label, **row.role._asdict(), "same_as": row.same_as}


def planned_record(job: Job, row: PlannedRow) -> Row:
    return Row(
        **naming(row),
        op=job.op,
        variant=row.variant,
        epilogue=job.epilogue,
        **row.shape._asdict(),
        dtype=job.dtype,
        world=job.world,
        nodes=row.link.nodes,
        inter_bytes_per_s=row.link.inter_bytes_per_s,
        placement=job.placement,
        link=row.link.name,
        link_bytes_per_s=row.link.rate_limited_bytes_per_s,
        link_latency_us=row.link.modelled_latency_us,
        options=as_stored(row.options) if row.options else {},
        option_sources=row.option_sources,
        method=RowMethod(**asdict(job.method)),
        status="planned",
    )
