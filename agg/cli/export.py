"""agg export"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from agg.benchmark.records import store
from agg.benchmark.records.results import Results
from agg.benchmark.report.console import print_note, print_report
from agg.benchmark.report.grid import as_markdown
from agg.benchmark.report.spreadsheet import to_csv
from agg.benchmark.report.table import summarise
from agg.config.names import choose
from agg.errors import BadInput
from agg.files import check_not_input, check_output, write_atomically

_WRITERS: dict[str, Callable[[Results], str]] = {"csv": to_csv, "markdown": lambda run: as_markdown(summarise(run))}
_SUFFIXES = {".csv": "csv", ".md": "markdown", ".markdown": "markdown"}


def export(
    file: Annotated[Path, Argument(metavar="RUN.json", help="A results file of agg or mKernel.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="A .csv or .md file. Default: standard output.")] = None,
    form: Annotated[str | None, Option("--format", metavar="NAME", help="csv or markdown. Default: as --out ends, else csv.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite that file.")] = False,
) -> None:  # fmt: skip
    """Write a run as CSV or Markdown."""
    if form is None:
        form = _SUFFIXES.get(out.suffix.lower()) if out else "csv"
    if form is None:
        raise BadInput(f"The name {out} does not say what to write. End it in .csv or .md, or add --format.")
    text = _WRITERS[choose("format", "markdown" if form.lower() == "md" else form, _WRITERS)](store.load_any(file))
    if out is None:
        print_report(text)
        return
    check_not_input(out, file, "file being exported")
    check_output(out, force)
    write_atomically(out, text.encode(), force)
    print_note(f"Saved {out}")
