"""Whether a sweep may complete an earlier results file: only if the file then reads as one run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agg.benchmark.plan.job import Job
from agg.benchmark.plan.resolve import PlannedRow
from agg.benchmark.records.planned import planned_record
from agg.benchmark.records.results import Results, Row
from agg.benchmark.report.changes import differences
from agg.benchmark.report.console import print_warning
from agg.config.backends import with_backend
from agg.errors import BadInput

_REMEDY = "Resume it with the command that made it, or choose another --out."
_SETUP = ("op", "dtype", "world", "nodes", "placement", "link", "inter_bytes_per_s")
# A job that is started again may land on another node, but not on another kind of GPU or other software.
_MACHINE = ("device", "sms_per_rank", "agg", "torch", "triton", "cuda", "nccl", "nvshmem")


def check_resumable(earlier: Results, path: Path, job: Job, rows: Sequence[PlannedRow]) -> None:
    planned = {row.id: row for row in rows}
    first = planned_record(job, rows[0])
    for row in earlier.rows:
        _require_same(path, _fields(row, _SETUP), _fields(first, _SETUP), "")
        _require_same_latency(path, row, first)
        if row.id not in planned:
            raise BadInput(f"{path} has the row {row.id}, which this sweep lacks. {_REMEDY}")
        # A row that failed runs again, so its options may be what mends it.
        if row.status == "ok":
            wanted = planned_record(job, planned[row.id])
            _require_same_backend(path, row, wanted)
            run, asked = _as_run(row), _as_asked(wanted, job)
            for name in (*_left_to_tuning(row, wanted), *_newer_options(row, wanted)):
                run[name] = asked[name] = None
            _require_same(path, run, asked, f" in row {row.id}")


def continued(earlier: Results, path: Path | None, fresh: Results) -> Results:
    """`earlier`, with a record of this start and of all in which its environment differs."""
    first, now = earlier.environment, fresh.environment
    first_machine, machine = ({key: facts.get(key) for key in _MACHINE} for facts in (first, now))
    _require_same(path, first_machine, machine, "", "Choose another --out.")
    for change in differences(*({"variables": facts.get("variables")} for facts in (first, now))):
        print_warning(f"The environment differs from that of {path}, and both are recorded. {change}.")
    start = {"created": fresh.created} | {key: value for key, value in now.items() if first.get(key) != value}
    starts = first["resumed"] if isinstance(first.get("resumed"), list) else []
    return earlier.model_copy(update={"environment": first | {"resumed": [*starts, start]}})


def _require_same_latency(path: Path, row: Row, wanted: Row) -> None:
    then, now = (f"{one.as_link().latency_us:g}us" for one in (row, wanted))
    remedy = f"Add --link-latency {then}, or choose another --out."
    _require_same(path, {"a link latency of": then}, {"a link latency of": now}, "", remedy)


def _require_same_backend(path: Path, row: Row, wanted: Row) -> None:
    """The command that made a file without a back end may choose another one today."""
    if "backend" not in row.options:
        then, now = ({"backend": with_backend(one.options)["backend"]} for one in (row, wanted))
        _require_same(path, then, now, "", f"Add --option backend={then['backend']}, or choose another --out.")


def _left_to_tuning(*rows: Row) -> list[str]:
    """The cache may have changed since, which is no change to the command. A row records what it ran with."""
    if not any("tuned" in row.option_sources.values() for row in rows):
        return []
    is_open = ("tuned", "auto", "default")
    return [name for name in rows[0].options if all(row.option_sources.get(name) in is_open for row in rows)]


def _newer_options(row: Row, wanted: Row) -> list[str]:
    """Those that agg gained after the row was stored, unless this run sets them."""
    stored = with_backend(row.options)
    return [name for name, source in wanted.option_sources.items() if source == "default" and name not in stored]


def _fields(row: Row, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(row, name) for name in names}


def _as_run(row: Row) -> dict[str, Any]:
    method = row.method
    counts = {
        "warmup": method.warmup if method.warmup_end == "fixed" else None,
        "iters": method.iters if method.iters_end == "fixed" else None,
    }
    impls = sorted({*(row.timings or {}), *(row.skipped or {})})
    return _common(row) | counts | {"impls": ",".join(impls), "trace": row.trace is not None}


def _as_asked(row: Row, job: Job) -> dict[str, Any]:
    counts = {"warmup": job.method.warmup, "iters": job.method.iters}
    return _common(row) | counts | {"impls": ",".join(sorted(job.impls)), "trace": job.trace}


def _common(row: Row) -> dict[str, Any]:
    return {
        "link_bytes_per_s": row.link_bytes_per_s,
        **with_backend(row.options),
        "check_calls": row.method.check_calls,
    }


def _require_same(
    path: Path | None, before: Mapping[str, Any], now: Mapping[str, Any], where: str, remedy: str = _REMEDY
) -> None:
    for name in (*before, *now):
        if before.get(name) != now.get(name):
            then, asked = ("unset" if value is None else value for value in (before.get(name), now.get(name)))
            raise BadInput(f"{path} was made with {name} {then}{where}, and this run has {asked}. {remedy}")
