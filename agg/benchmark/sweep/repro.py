"""From a stored row back to a job that runs it alone."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from agg.benchmark.plan.backward import FORWARD_OPS, WEIGHT_GRADIENT
from agg.benchmark.plan.job import Job, Role, RowRequest
from agg.benchmark.plan.links import LOGGED_LINK
from agg.benchmark.plan.request import make_job
from agg.benchmark.plan.settings import ENVIRONMENT_PREFIX, Settings, give
from agg.benchmark.plan.shapes import parse_shape
from agg.benchmark.records.results import Results, Row
from agg.config.backends import as_given
from agg.errors import BadInput


def select_row(results: Results, path: Path, shape: str | None, row_id: str | None) -> Row:
    """The one row that matches all that is given."""
    if not results.rows:
        raise BadInput(f"{path} has no rows. Name a file that agg sweep wrote.")
    matches = [
        row
        for row in results.rows
        if (shape is None or parse_shape(shape, row.world, row.op) == row.shape) and row_id in (None, row.id)
    ]
    if len(matches) == 1:
        return matches[0]
    wanted = " and ".join(f"{flag} {value}" for flag, value in (("--shape", shape), ("--row", row_id)) if value)
    problem = f"has {len(matches) or 'no'} rows" + (f" that match {wanted}" if wanted else "")
    ids = ", ".join(row.id for row in matches or results.rows)
    raise BadInput(f"{path} {problem}. Choose one with --row: {ids}.")


def stored_job(row: Row, timeout_s: float | None, environ: Mapping[str, str]) -> Job:
    """Built from the row alone: neither overrides nor today's defaults have a say."""
    settings = Settings(
        op=FORWARD_OPS.get(row.op, row.op),
        phase=WEIGHT_GRADIENT if row.op in FORWARD_OPS else None,
        dtype=row.dtype,
        placement=row.placement,
        link=None if row.link == LOGGED_LINK else row.link,
        world=row.world,
        nodes=row.nodes,
        shapes=None if row.variant else [str(row.shape)],
        variant=[row.variant] if row.variant else None,
        impls=list(row.timings) if row.timings else None,
        warmup=row.method.warmup,
        iters=row.method.iters,
        check_calls=row.method.check_calls,
        tuned=False,
        timeout=row.method.timeout_s if timeout_s is None else timeout_s,
    )
    launch = {name: value for name, value in environ.items() if not name.startswith(ENVIRONMENT_PREFIX)}
    job, _ = make_job(settings, environ=launch, count_gpus=lambda: row.world)
    stored = as_given(row.options) if job.operator.gemm else row.options
    given = dict(give(name, value, "stored", f"The stored {name} = {value}") for name, value in stored.items())
    link = row.as_link() if row.placement == "solo" else job.link
    role = Role(row.model, row.layer, row.tokens, row.phase, row.blocks)
    return replace(job, link=link, rows=(RowRequest(row.id, row.shape, given, row.variant, row.label, role),))
