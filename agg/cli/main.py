"""The `agg` command."""

import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

import agg
from agg.benchmark.report.console import print_error
from agg.cli.compare import compare
from agg.cli.doctor import doctor
from agg.cli.export import export
from agg.cli.listing import list_things
from agg.cli.plot import plot
from agg.cli.report import report
from agg.cli.repro import repro
from agg.cli.sweep import sweep
from agg.cli.tune import tune
from agg.errors import AggError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (sweep, report, repro, plot, compare, export, tune, doctor):
    app.command()(command)
app.command("list")(list_things)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"agg {agg.__version__}")
        raise typer.Exit


def _listing_flag(what: str) -> Any:
    def print_listing(asked: bool) -> None:
        if asked:
            list_things(what, as_json=True)
            raise typer.Exit

    return typer.Option(f"--jsonlist-{what}", callback=print_listing, help=f"The same as: list {what} --json")


@app.callback()
def _agg(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    benches: Annotated[bool, _listing_flag("benches")] = False,
    devices: Annotated[bool, _listing_flag("devices")] = False,
) -> None:
    """Measure how much of an all-gather or a reduce-scatter hides behind its GEMM.

    Exit status: 0 good, 1 a row failed or a comparison regressed, 2 bad input.
    """


def main() -> None:
    run_command(lambda: app(prog_name="agg"))


def run_command(command: Callable[[], object]) -> None:
    # A name from a file may hold characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command()
    except AggError as error:
        print_error(error)
        sys.exit(error.status)
