"""The part of a record that is known before anything runs."""

from dataclasses import asdict
from typing import Any

from agg.benchmark.plan.experts.load import load_of
from agg.benchmark.plan.experts.recording import pack
from agg.benchmark.plan.job import Job, RowRequest
from agg.benchmark.plan.resolve import PlannedRow, routed_bytes
from agg.benchmark.records.invocation import anonymous_message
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
        **_of_experts(job, row),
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


def _of_experts(job: Job, row: PlannedRow) -> dict[str, Any]:
    if not (routing := row.routing):
        return {}
    load = load_of(routing, row.shape.m, job.world)
    return {
        "experts": routing.experts.total,
        "top_k": routing.experts.top_k,
        "gated": row.gated or None,
        "routing": anonymous_message(routing.name) if routing.recorded else routing.name,
        "routing_seed": routing.seed,
        "routing_ids": routing.recorded and pack(routing.recorded),
        "routing_digest": routing.digest,
        "imbalance": load.imbalance,
        "expert_imbalance": load.expert_imbalance,
        "expert_rows": load.rows,
        "link_bytes": routed_bytes(job, row.shape, routing),
    }
