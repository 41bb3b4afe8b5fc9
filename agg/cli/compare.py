"""agg compare"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from agg.benchmark.records import store
from agg.benchmark.report import comparison
from agg.benchmark.report.console import print_report
from agg.benchmark.report.grid import as_markdown, as_text
from agg.benchmark.report.labels import timed_impls
from agg.cli.numbers import percent
from agg.config.names import choose, split_list
from agg.errors import BadInput


def compare(
    old: Annotated[Path, Argument(metavar="OLD.json", help="The reference: a results file of agg or mKernel.")],
    new: Annotated[Path, Argument(metavar="NEW.json", help="The run to judge.")],
    threshold: Annotated[float | None, Option(parser=percent, metavar="PERCENT", help="The least change that counts. Default: 5.")] = None,
    impls: Annotated[str | None, Option(metavar="LIST", help="The implementations to judge. Default: each row's first, which is fused where that was timed.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
) -> None:  # fmt: skip
    """Call each row faster, slower, the same or too noisy.

    The exit status is 1 if a row is slower or failed.
    """
    runs = store.load_any(old), store.load_any(new)
    timed = timed_impls(row for run in runs for row in run.rows)
    judged = [choose("implementation", name, timed) for name in split_list(impls or "")]
    found = comparison.compare(
        *runs, comparison.DEFAULT_THRESHOLD if threshold is None else threshold / 100, judged
    )
    print_report((as_markdown if markdown else as_text)(found.parts))
    if not found.lines:
        raise BadInput(
            f"{old} and {new} time nothing in common. Name runs with the same shapes, set-up and implementations, "
            "or overlay these with agg plot."
        )
    raise typer.Exit(int(found.regressed))
