"""The table at the end of a sweep."""

from collections.abc import Callable, Sequence

from rich import box
from rich.table import Table

from agg.records.results import Results, Row
from agg.report.console import print_whole, printable
from agg.report.labels import by_setup, format_ms, format_ratio, format_size, gb_per_s, timed_impls

Columns = dict[str, Callable[[Row], str]]


def make_table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    table.add_column(printable(first), no_wrap=True)
    for heading in others:
        table.add_column("\n".join(map(printable, heading.split("\n"))), justify="right", no_wrap=True)
    return table


def print_results(results: Results) -> None:
    for setup, rows in by_setup(results).items():
        columns = _columns(setup.op, rows)
        table = make_table(*columns)
        for row in rows:
            table.add_row(*(printable(cell(row)) for cell in columns.values()))
        print(f"{setup.title}\n{setup.subtitle}", flush=True)
        print_whole(table)
        notes = [f"{impl} did not run: {why}." for row in rows for impl, why in (row.skipped or {}).items()]
        notes += [f"{row.shape} failed: {row.error}" for row in rows if row.error]
        for note in dict.fromkeys(notes):
            print(printable(note), flush=True)


def _columns(op: str, rows: Sequence[Row]) -> Columns:
    columns: Columns = {"M x N x K": lambda row: str(row.shape)}
    if op == "gather":
        columns = {"variant": lambda row: str(row.variant), "size": lambda row: format_size(row.gathered_bytes)}
    columns["comm\nSMs"] = _comm_sms
    for name in _swept_options(rows):
        columns[name] = lambda row, name=name: str(row.options.get(name, "-")).lower()  # type: ignore[misc]
    for impl in timed_impls(rows):
        columns[f"{impl}\nms"] = lambda row, impl=impl: format_ms(row.median_ms(impl))  # type: ignore[misc]
    if op == "gather":
        columns["copy\nGB/s"] = lambda row: format_ms(gb_per_s(row, ms)) if (ms := row.median_ms("copy")) else "-"
    else:
        columns["limit\nratio"] = lambda row: format_ratio(row.limit_ratio)
        columns["speedup"] = lambda row: format_ratio(row.speedup)
        columns["rel_error"] = lambda row: "-" if row.rel_error is None else f"{row.rel_error:.1e}"
    if any(row.trace for row in rows):
        columns["bound"] = lambda row: row.trace.bound if row.trace else "-"
    return columns | {"status": lambda row: row.status}


def _comm_sms(row: Row) -> str:
    count = str((row.launched or {}).get("comm_ctas", "-"))
    return f"auto {count}" if row.option_sources.get("num_comm_sms") == "auto" else count


def _swept_options(rows: Sequence[Row]) -> list[str]:
    """Besides the SM count, those that a user gave several values for one shape."""
    values: dict[tuple[str, object], set[str]] = {}
    for row in rows:
        for name, source in row.option_sources.items():
            if name != "num_comm_sms" and source not in ("default", "variant"):
                values.setdefault((name, row.shape), set()).add(str(row.options.get(name)))
    return list(dict.fromkeys(name for (name, _), seen in values.items() if len(seen) > 1))
