"""agg doctor"""

import os
from pathlib import Path
from typing import Annotated

import typer

from agg.benchmark.plan.placement import Torchrun
from agg.benchmark.report.console import print_note, print_report
from agg.benchmark.report.grid import Notes, as_text
from agg.errors import BadInput
from agg.files import check_output


def doctor(
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Run the whole acceptance test, and write its findings here."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite that file.")] = False,
) -> None:
    """Check this machine, and run a small case on it.

    It says which placements work and how to mend the others. With --out it runs every operator and mechanism on all
    GPUs under stress, and measures each pair's link. The exit status is 1 if a case fails.
    """
    from agg.benchmark.doctor.acceptance import accept  # NVML is slow to import
    from agg.benchmark.doctor.case import run_case
    from agg.benchmark.doctor.diagnosis import obstacles, run_checks
    from agg.benchmark.doctor.machine import examine

    if Torchrun.detect(os.environ):
        raise BadInput("agg doctor starts its own workers. Run it without torchrun, on each node.")
    if out:
        check_output(out, force)
    checks = run_checks(machine := examine())
    failed = obstacles(checks)
    remedies: dict[str, list[str]] = {}
    for name, check in checks.items():
        if check.remedy:
            remedies.setdefault(check.remedy, []).append(name)
    found = [f"{'no' if check.remedy else 'ok'}  {name:<18} {check.found}" for name, check in checks.items()]
    verdicts = [f"{name:<7} {'lacks ' + ', '.join(lacks) if lacks else 'works'}" for name, lacks in failed.items()]
    mending = [f"{', '.join(names)}: {remedy}" for remedy, names in remedies.items()]
    print_report(as_text([Notes(found, "Checks"), Notes(verdicts, "Placements"), Notes(mending, "To mend")]) + "\n")
    if out:
        raise typer.Exit(accept(machine, checks, out, force))
    best = next((placement for placement, lacks in failed.items() if not lacks), None)
    if best:
        print_note(f"Running a small case on {best}.")
    raise typer.Exit(int(best is None or run_case(best) != 0))
