"""Starting a sweep, as its launcher or as one of the user's own torchrun workers."""

import os
import pickle
import tempfile
from dataclasses import replace
from pathlib import Path

from agg.benchmark.placements.launch import run_workers
from agg.benchmark.placements.peak import ask_max_clock, find_max_clock
from agg.benchmark.plan.job import Job
from agg.benchmark.plan.placement import Torchrun, expected_device
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.records.planned import planned_record
from agg.benchmark.records.results import Results
from agg.benchmark.sweep.order import Driver, DriverLoader, Order, Work
from agg.benchmark.sweep.tuned import tuned_for
from agg.comm.topology import free_host_bytes


def dry_run(job: Job) -> Results:
    """What would run. Memory is not checked, since the run may be meant for another machine."""
    device = expected_device(job, dry_run=True)
    rows = [planned_record(job, row) for row in plan_rows(job, device, None, tuned_for(job, device))]
    return Results(environment={"device": device.name, "sms_per_rank": device.sm_count}, rows=rows)


def start(order: Order) -> int:
    """Returns the exit status."""
    if Torchrun.detect(os.environ):
        from agg.benchmark.sweep.worker import work

        return work(order, _load_driver)
    # The workers check again with what they find; this refuses without the wait for them.
    job = order.job
    device = expected_device(job, dry_run=False)
    order.output.check(job, plan_rows(job, device, free_host_bytes(), tuned_for(job, device)), device.name)
    if order.max_clock is None and job.placement != "cpu":
        order = replace(order, max_clock=find_max_clock(0) or ask_max_clock())
    return launch(order, _load_driver)


def _load_driver() -> Driver:
    from agg.benchmark.sweep.driver import run_sweep

    return run_sweep


def launch(order: Work, load_driver: DriverLoader) -> int:
    """Returns the workers' exit status."""
    with tempfile.TemporaryDirectory(prefix="agg-") as scratch:
        order_file = Path(scratch, "order.pickle")
        order_file.write_bytes(pickle.dumps((order, load_driver)))
        return run_workers(order.job, "agg.benchmark.sweep.worker", [str(order_file)], Path(scratch))
