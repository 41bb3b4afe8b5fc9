"""agg repro"""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from agg.errors import BadInput
from agg.plan.placement import Torchrun
from agg.records import store
from agg.report.console import print_note
from agg.report.reproduction import print_reproduction
from agg.sweep.order import Order
from agg.sweep.repro import select_row, stored_job
from agg.sweep.start import start


def repro(
    file: Annotated[Path, typer.Argument(metavar="RUN.json", help="A results file.")],
    shape: Annotated[str | None, Option(metavar="S", help="The row's shape, as S or MxNxK.")] = None,
    row: Annotated[str | None, Option(metavar="ID", help="The row's id.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Keep the new row in this file.")] = None,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="The longest wait for a peer. Default: as stored.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite that file.")] = False,
) -> None:  # fmt: skip
    """Run one stored row alone, in new processes, with exactly its stored options."""
    if Torchrun.detect(os.environ):
        raise BadInput("agg repro starts its own workers. Run it without torchrun.")
    results = store.load(file)
    stored = select_row(results, file, shape, row)
    if out and os.path.exists(out) and out.samefile(file):
        raise BadInput(f"--out {out} is the file being reproduced, whose rows would be lost. Choose another.")
    with tempfile.TemporaryDirectory(prefix="agg-") as scratch:
        path = out or Path(scratch, "again.json")
        status = start(Order(stored_job(stored, timeout), path, force, print_table=False))
        if status == 0:
            print_reproduction(stored, results.environment, store.load(path))
            if out:
                print_note(f"Saved {out}")
    raise typer.Exit(status)
