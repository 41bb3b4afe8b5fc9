"""The table at the end of a sweep."""

from rich import box
from rich.table import Table

from agg.records.results import Results, Row
from agg.report.console import print_whole, printable
from agg.report.labels import by_setup, format_ms, format_ratio, timed_impls


def make_table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    table.add_column(printable(first), no_wrap=True)
    for heading in others:
        table.add_column("\n".join(map(printable, heading.split("\n"))), justify="right", no_wrap=True)
    return table


def print_results(results: Results) -> None:
    for setup, rows in by_setup(results).items():
        impls = timed_impls(rows)
        times = (f"{impl}\nms" for impl in impls)
        table = make_table("M x N x K", "comm\nSMs", *times, "limit\nratio", "speedup", "rel_error", "status")
        for row in rows:
            table.add_row(*_cells(row, impls))
        print(f"{setup.title}\n{setup.subtitle}", flush=True)
        print_whole(table)
        for row in rows:
            if row.error:
                print(printable(f"{row.shape} failed: {row.error}"), flush=True)


def _cells(row: Row, impls: list[str]) -> list[str]:
    return [
        str(row.shape),
        str((row.launched or {}).get("comm_ctas", "-")),
        *(format_ms(row.median_ms(impl)) for impl in impls),
        format_ratio(row.limit_ratio),
        format_ratio(row.speedup),
        "-" if row.rel_error is None else f"{row.rel_error:.1e}",
        row.status,
    ]
