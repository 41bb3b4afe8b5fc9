"""A stored row beside its reproduction."""

from typing import Any

from agg.records.results import Results, Row
from agg.report.console import print_whole, printable
from agg.report.labels import by_setup, format_ms, timed_impls
from agg.report.table import make_table


def print_reproduction(stored: Row, stored_environment: dict[str, Any], again: Results) -> None:
    [(setup, [row])] = by_setup(again).items()
    print(f"{printable(row.id)}\n{setup.title}\n{setup.subtitle}", flush=True)
    table = make_table("", "stored\nms", "now\nms", "change")
    for impl in timed_impls([stored, row]):
        before, now = stored.median_ms(impl), row.median_ms(impl)
        change = f"{now / before - 1:+.1%}" if before and now else "-"
        table.add_row(printable(impl), format_ms(before), format_ms(now), change)
    print_whole(table)
    lines = [f"The {when} row failed: {r.error}" for when, r in (("stored", stored), ("new", row)) if r.error]
    launched = ", ".join(f"{name} {count}" for name, count in (row.launched or {}).items())
    lines += _compare("Launched", stored.launched or {}, row.launched or {}, f"the same ({launched})")
    lines += _compare("Options", stored.options, row.options, "the same")
    lines += _compare("Hardware and versions", stored_environment, again.environment, "the same")
    for line in lines:
        print(printable(line))


def _compare(heading: str, before: dict[str, Any], now: dict[str, Any], if_same: str) -> list[str]:
    differences = [
        f"  {key}: was {before.get(key, 'not recorded')}, now {now.get(key, 'not recorded')}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]
    return [f"{heading}: different", *differences] if differences else [f"{heading}: {if_same}"]
