"""Planning a sweep for a machine that need not be this one."""

from agg.plan.device import NOMINAL_H100
from agg.plan.request import make_job
from agg.plan.resolve import plan_rows
from agg.plan.settings import Settings, give


def job_for(gpus=1, environ=None, options=None, **settings):
    given = tuple(give(name, value, "command-line", f"{name}={value}") for name, value in (options or {}).items())
    job, _ = make_job(Settings(**settings, options=given), environ or {}, lambda: gpus)
    return job


def plan(device=NOMINAL_H100, host_bytes=2**40, **request):
    return plan_rows(job_for(**request), device, host_bytes)
