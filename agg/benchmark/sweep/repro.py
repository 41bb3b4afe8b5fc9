"""From a stored row back to a job that runs it alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from agg.benchmark.plan.cases import FORWARD_OPS, WEIGHT_GRADIENT
from agg.benchmark.plan.experts.choice import Source, choose_routing, is_drawn, read_sources
from agg.benchmark.plan.experts.recording import unpack
from agg.benchmark.plan.experts.routing import Routing
from agg.benchmark.plan.job import Job, Plugin, Role, RowRequest
from agg.benchmark.plan.links import LOGGED_LINK
from agg.benchmark.plan.plugins import OWN_IMPLS, with_plugins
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


def require_plugins(row: Row, plugins: Sequence[Plugin]) -> None:
    """A file's names are never looked up, not even among the installed plug-ins."""
    given = {plugin.name for plugin in plugins}
    if missing := [impl for impl in row.timings or {} if impl not in OWN_IMPLS and impl not in given]:
        raise BadInput(
            f"Row {row.id} timed the plug-in {missing[0]}, and a results file loads no code. "
            f"Add --plugin {missing[0]}=FILE.py:FUNCTION, or --plugin {missing[0]} if it is installed."
        )


def stored_job(
    row: Row, timeout_s: float | None, environ: Mapping[str, str], plugins: Sequence[Plugin] = ()
) -> Job:
    """Built from the row alone: neither overrides nor today's defaults have a say."""
    own = [impl for impl in row.timings or {} if impl in OWN_IMPLS]
    settings = Settings(
        op=FORWARD_OPS.get(row.op, row.op),
        phase=WEIGHT_GRADIENT if row.op in FORWARD_OPS else None,
        dtype=row.dtype,
        epilogue=row.epilogue,
        placement=row.placement,
        link=None if row.link == LOGGED_LINK else row.link,
        world=row.world,
        nodes=row.nodes,
        shapes=None if row.variant else [str(row.shape)],
        variant=[row.variant] if row.variant else None,
        impls=own or None,
        warmup=row.method.warmup,
        iters=row.method.iters,
        check_calls=row.method.check_calls,
        tuned=False,
        timeout=row.method.timeout_s if timeout_s is None else timeout_s,
    )
    launch = {name: value for name, value in environ.items() if not name.startswith(ENVIRONMENT_PREFIX)}
    job, _ = make_job(settings, environ=launch, count_gpus=lambda: row.world)
    job = with_plugins(job, plugins, alone=bool(row.timings) and not own)
    stored = as_given(row.options) if job.operator.gemm else row.options
    given = dict(give(name, value, "stored", f"The stored {name} = {value}") for name, value in stored.items())
    link = row.as_link() if row.placement == "solo" else job.link
    role = Role(row.model, row.layer, row.tokens, row.phase, row.blocks, row.guess)
    request = RowRequest(row.id, row.shape, given, row.variant, row.label, role)
    if job.operator.has_experts:
        gated = bool(row.gated) and not job.operator.combines
        request = replace(request, routing=_stored_routing(row), gated=gated)
    return replace(job, link=link, rows=(request,))


def _stored_routing(row: Row) -> Routing:
    """A file's name is never opened: recorded ids are in the row."""
    tokens, name = min(row.tokens or row.m, row.m), str(row.routing)
    if row.routing_ids and row.top_k:
        source: Source = unpack(name, row.routing_ids, tokens, row.top_k)
    elif is_drawn(name):
        [source] = read_sources([name])
    else:
        raise BadInput(f"It has no ids for its routing {name}. Restore the file.")
    routing, _ = choose_routing(source, row.routing_seed, row.experts, row.top_k, tokens, row.world)
    if routing.digest != row.routing_digest:
        raise BadInput(f"Its routing has the digest {routing.digest}, not {row.routing_digest}. Restore the file.")
    return routing
