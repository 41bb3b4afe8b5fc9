"""A small sweep that shows whether a placement really works."""

import os

from agg.benchmark.plan.request import make_job
from agg.benchmark.plan.settings import Settings
from agg.benchmark.records.results import Results, Row
from agg.benchmark.report.console import print_error, print_report, printable
from agg.benchmark.report.labels import setup_of
from agg.benchmark.sweep.order import Order
from agg.benchmark.sweep.output import Unsaved
from agg.benchmark.sweep.start import start
from agg.comm.topology import count_gpus
from agg.errors import AggError


def outcome_of(row: Row) -> str:
    return f"failed: {row.error}" if row.error else f"is right on every rank (rel_error {row.rel_error:.1e})."


def own_environment() -> dict[str, str]:
    """Without the overrides that are meant for the user's shapes."""
    return {name: value for name, value in os.environ.items() if not name.startswith("AG_GEMM_")}


class _Verdict(Unsaved):
    def report(self, results: Results) -> bool:
        for row in results.rows:
            print_report(printable(f"{setup_of(row, '').title}: {row.shape} {outcome_of(row)}") + "\n")
        return True


def run_case(placement: str) -> int:
    """Ragged, and with calls back to back. Returns the exit status."""
    world = count_gpus() if placement == "gpus" else 2
    shape, calls = (f"{9 * world}x24x72", 2) if placement == "cpu" else (f"{387 * world}x1000x4104", 16)
    settings = Settings(
        placement=placement, world=world, shapes=[shape], impls=["fused", "serial"],
        warmup=0, iters=1, check_calls=calls, tuned=False,
    )  # fmt: skip
    try:
        return start(Order((make_job(settings, own_environment(), count_gpus)[0],), _Verdict()))
    except AggError as error:
        print_error(error)
        return AggError.status
