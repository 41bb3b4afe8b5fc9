"""agg repro"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from agg.benchmark.placements.peak import clock_from_flag
from agg.benchmark.plan.placement import Torchrun
from agg.benchmark.records import store
from agg.benchmark.records.invocation import describe_invocation
from agg.benchmark.report.console import print_note
from agg.benchmark.report.reproduction import print_reproduction
from agg.benchmark.sweep.order import Order
from agg.benchmark.sweep.output import ReproducedRow
from agg.benchmark.sweep.repro import require_plugins, select_row, stored_job
from agg.benchmark.sweep.start import start
from agg.cli import flags
from agg.cli.numbers import seconds
from agg.config.names import check_timeout
from agg.errors import BadInput
from agg.files import check_not_input, check_output, file_identity


def repro(
    file: Annotated[Path, typer.Argument(metavar="RUN.json", help="A results file.")],
    shape: Annotated[str | None, Option(metavar="S", help="The row's shape, as S or MxNxK.")] = None,
    row: Annotated[str | None, Option(metavar="ID", help="The row's id.")] = None,
    plugin: flags.Plugins = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Keep the new row in this file.")] = None,
    timeout: Annotated[float | None, Option(parser=seconds, metavar="SECONDS", help="The longest wait for a peer. Default: as stored.")] = None,
    max_clock_mhz: Annotated[str | None, Option(metavar="N", help="The GPU's maximum SM clock, for the share of peak. Default: read from the GPU.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite that file.")] = False,
) -> None:  # fmt: skip
    """Run one stored row again, alone.

    It runs in new processes, with exactly its stored options whatever the environment says. A row from several
    real nodes needs the same torchrun around this command.
    """
    torchrun = Torchrun.detect(os.environ)
    results = store.load(file)
    stored = select_row(results, file, shape, row)
    plugins = flags.plugins(plugin, out)
    require_plugins(stored, plugins)
    if timeout is not None:
        check_timeout(timeout)
    clock = clock_from_flag(max_clock_mhz)
    if out:
        check_not_input(out, file, "file being reproduced")
        check_output(out, force)
    with tempfile.TemporaryDirectory(prefix="agg-") as scratch:
        path = out or Path(scratch, "again.json")
        before = file_identity(path)
        try:
            output = ReproducedRow(path, force)
            invocation = describe_invocation(["agg", *sys.argv[1:]], os.environ)
            status = start(Order((stored_job(stored, timeout, os.environ, plugins),), output, invocation, clock))
        except BadInput as error:
            raise BadInput(
                f"Row {stored.id} cannot run here as stored, and only agg sweep changes a row's settings. {error}"
            ) from None
        # A failed row is saved too, and its differences are the first clue to why it failed.
        if file_identity(path) != before and not (torchrun and torchrun.rank):
            print_reproduction(stored, results.environment, store.load(path))
            if out:
                print_note(f"Saved {out}")
    raise typer.Exit(status)
