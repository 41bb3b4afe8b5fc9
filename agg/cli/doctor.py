"""agg doctor"""

import os

import typer

from agg.benchmark.plan.placement import Torchrun
from agg.benchmark.report.console import print_note, print_report
from agg.benchmark.report.grid import Notes, as_text
from agg.errors import BadInput


def doctor() -> None:
    """Check this machine, and run a small case on it.

    It says which placements work and how to mend the others. The exit status is 1 if the case fails.
    """
    from agg.benchmark.doctor.case import run_case  # NVML is slow to import
    from agg.benchmark.doctor.diagnosis import obstacles, run_checks
    from agg.benchmark.doctor.machine import examine

    if Torchrun.detect(os.environ):
        raise BadInput("agg doctor starts its own workers. Run it without torchrun, on each node.")
    checks = run_checks(examine())
    failed = obstacles(checks)
    remedies: dict[str, list[str]] = {}
    for name, check in checks.items():
        if check.remedy:
            remedies.setdefault(check.remedy, []).append(name)
    found = [f"{'no' if check.remedy else 'ok'}  {name:<18} {check.found}" for name, check in checks.items()]
    verdicts = [f"{name:<7} {'lacks ' + ', '.join(lacks) if lacks else 'works'}" for name, lacks in failed.items()]
    mending = [f"{', '.join(names)}: {remedy}" for remedy, names in remedies.items()]
    print_report(as_text([Notes(found, "Checks"), Notes(verdicts, "Placements"), Notes(mending, "To mend")]) + "\n")
    best = next((placement for placement, lacks in failed.items() if not lacks), None)
    if best:
        print_note(f"Running a small case on {best}.")
    raise typer.Exit(int(best is None or run_case(best) != 0))
