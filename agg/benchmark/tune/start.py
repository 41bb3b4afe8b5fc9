"""Starting a tuning: on workers, or only in the compiler."""

import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import agg
from agg.benchmark.placements.launch import stopping_cleanly
from agg.benchmark.plan.placement import Torchrun, expected_device
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.records import store
from agg.benchmark.report.console import print_note
from agg.benchmark.report.progress import SearchProgress
from agg.benchmark.sweep.order import Driver
from agg.benchmark.sweep.start import launch
from agg.benchmark.tune.journal import Journal, new_search, new_tuning
from agg.benchmark.tune.order import TuneOrder
from agg.benchmark.tune.search import Searcher, Setting, Shares
from agg.comm.topology import free_host_bytes
from agg.config.device import DeviceSpec
from agg.files import file_identity


def start_tuning(order: TuneOrder) -> int:
    """Returns the exit status."""
    job = order.job
    if Torchrun.detect(os.environ):
        from agg.benchmark.sweep.worker import work

        return work(order, _load_driver)
    # The workers check again with what they find; this refuses without the wait for them.
    device = expected_device(job, dry_run=False)
    order.space.on(device.arch)
    rows = plan_rows(job, device, free_host_bytes())
    if job.placement != "shared":  # only its workers know their SM count
        searches = [new_search(row.id, row.label, job.problem(row.shape, device)) for row in rows]
        order.output.begin(new_tuning(searches, order.space, {}))
    with tempfile.TemporaryDirectory(prefix="agg-") as scratch:
        return _launch_until_done(replace(order, restart_flag=Path(scratch, "restart")))


def _load_driver() -> Driver:
    from agg.benchmark.tune.driver import run_tuning

    return run_tuning


def _launch_until_done(order: TuneOrder) -> int:
    """A variant that takes the GPU down with it is recorded as failed, so new workers get past it."""
    assert order.restart_flag
    deadline_s, failed = time.monotonic() + order.budget_s, 0
    while (status := launch(order, _load_driver)) == 1 and order.restart_flag.exists():
        order.restart_flag.unlink()
        tuning = store.as_tuning(store.read_document(order.output.path), order.output.path)
        before, failed = failed, sum(variant.status == "failed" for variant in tuning.variants)
        failed += sum(search.lone_finals for search in tuning.searches)
        if failed == before:
            break
        print_note("Starting new workers.")
        output = replace(order.output, overwrite=False, resume=True)
        order = replace(order, output=output, budget_s=max(0, deadline_s - time.monotonic()))
    return status


def compile_only(order: TuneOrder, devices: Sequence[DeviceSpec]) -> int:
    """Returns the exit status. `devices` are whole GPUs."""
    job, problems, searches = order.job, {}, []
    for number, whole in enumerate(devices, start=1):
        device = whole.share(job.world) if job.placement == "shared" else whole
        order.space.on(device.arch)
        for row in plan_rows(job, device, host_bytes=None):
            search_id = f"{row.id}-sm_{device.arch}" + (f"-{number}" if len(devices) > 1 else "")
            problems[search_id] = job.problem(row.shape, device)
            searches.append(new_search(search_id, row.label, problems[search_id]))
    environment = {"compile_only": True, "agg": agg.__version__, **order.invocation}
    journal = Journal(order.output.begin(new_tuning(searches, order.space, environment)), order.output.path)
    shares, before = Shares(order.budget_s, journal.tuning.searches), file_identity(order.output.path)
    try:
        with stopping_cleanly(), SearchProgress(shown=True) as progress:
            setting = Setting(order.space, journal, progress)
            for search in shares.open:
                Searcher(search, problems[search.id], setting, shares.of(search)).run(None)
    except SystemExit:
        if file_identity(order.output.path) != before:
            order.output.stopped()
        raise
    return int(not order.output.conclude(journal.tuning))
