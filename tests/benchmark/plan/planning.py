"""Planning a sweep for a machine that need not be this one."""

from agg.benchmark.plan.request import make_job
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.plan.settings import Settings, give
from agg.config.device import NOMINAL_H100


def job_for(gpus=1, environ=None, options=None, **settings):
    given = tuple(give(name, value, "command-line", f"{name}={value}") for name, value in (options or {}).items())
    job, _ = make_job(Settings(**settings, options=given), environ or {}, lambda: gpus)
    return job


def interpreted_job(**settings):
    """On `solo`, but with its GPU stood in for by the interpreter."""
    return job_for(**settings | {"options": {"backend": "portable", **settings.get("options", {})}})


def plan(device=NOMINAL_H100, host_bytes=2**40, **request):
    return plan_rows(job_for(**request), device, host_bytes)
