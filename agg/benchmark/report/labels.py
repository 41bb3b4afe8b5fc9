"""Words and number formats that tables and plots share."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from agg.benchmark.plan.job import impls_of
from agg.benchmark.plan.links import LOGGED_LINK
from agg.benchmark.records.results import Results, Row
from agg.benchmark.records.tuning import Search
from agg.benchmark.report.console import printable
from agg.ops.registry import OPERATORS


class Setup(NamedTuple):
    """Rows can share a table or a plot only if they agree in all of these."""

    device: str
    op: str
    dtype: str
    world: int
    placement: str
    link: str
    link_bytes_per_s: float | None
    nodes: int = 1
    inter_bytes_per_s: float | None = None
    link_latency_us: float | None = None
    epilogue: str | None = None
    routing: str | None = None

    @property
    def link_text(self) -> str:
        link = "no link" if self.link == "none" else f"link {self.link}"
        if self.link_bytes_per_s:
            link += f" (modelled, {self.link_bytes_per_s / 1e9:g} GB/s)"
        elif self.link == LOGGED_LINK:
            link += " (modelled, at a log's rates)"
        if self.inter_bytes_per_s:
            link += f", modelled {self.inter_bytes_per_s / 1e9:g} GB/s network"
        if self.link_latency_us:
            link += f", latency {self.link_latency_us:g} µs"
        return printable(link)

    @property
    def title(self) -> str:
        """An empty operator or a world of 0 stands for several, and is left out."""
        world = f"world {self.world}" if self.world else ""
        if self.nodes > 1:
            world = f"{world} as {self.nodes} nodes" if world else f"{self.nodes} nodes"
        parts = (
            self.op,
            self.epilogue and f"with {self.epilogue}",
            self.routing and f"routing {shorten(self.routing)}",
            self.dtype,
            world,
            f"placement {self.placement}",
            self.link_text,
        )
        return printable(", ".join(filter(None, parts)))

    @property
    def subtitle(self) -> str:
        caveat = {
            "cpu": "; these times say nothing about a GPU",
            "shared": "; all ranks on one GPU",
            "solo": "; one rank on one GPU",
        }
        return printable(self.device) + caveat.get(self.placement, "")

    @property
    def lines(self) -> list[str]:
        return [self.title, self.subtitle]

    @property
    def one_line(self) -> str:
        return "; ".join(self.lines)


def setup_of(row: Row | Search, device: str) -> Setup:
    # A log gives each row a rate of its own.
    rate = None if row.link == LOGGED_LINK else row.link_bytes_per_s
    link = row.link, rate, row.nodes, row.inter_bytes_per_s, row.link_latency_us or None
    setup = Setup(device, row.op, row.dtype, row.world, row.placement, *link)
    return setup._replace(epilogue=row.epilogue, routing=row.routing) if isinstance(row, Row) else setup


def device_of(results: Results) -> str:
    return str(results.environment.get("device") or "unknown device")


def by_setup(results: Results) -> dict[Setup, list[Row]]:
    device = device_of(results)
    groups: dict[Setup, list[Row]] = {}
    for row in results.rows:
        groups.setdefault(setup_of(row, device), []).append(row)
    return groups


def timed_impls(rows: Iterable[Row]) -> list[str]:
    """In their usual order, then any that this version does not know."""
    rows = list(rows)
    present = dict.fromkeys(impl for row in rows for impl in row.timings or {})
    usual = [impl for row in rows[:1] if row.op in OPERATORS for impl in impls_of(OPERATORS[row.op])]
    return [impl for impl in usual if impl in present] + [impl for impl in present if impl not in usual]


def given_options(row: Row) -> list[str]:
    """The names of those whose value a user chose."""
    return [name for name, at in row.option_sources.items() if at not in ("default", "auto", "variant", "tuned")]


def swept_options(rows: Sequence[Row]) -> list[str]:
    """Besides the mechanism and its SM count, those that a user gave several values for one shape."""
    values: dict[tuple[str, object], set[str]] = {}
    for row in rows:
        for name in given_options(row):
            if name not in ("mechanism", "num_comm_sms"):
                values.setdefault((name, row.shape), set()).add(str(row.options.get(name)))
    return list(dict.fromkeys(name for (name, _), seen in values.items() if len(seen) > 1))


def option_lines(row: Row, names: Iterable[str]) -> list[str]:
    return [shorten(f"{name} = {str(row.options.get(name)).lower()}") for name in names]


def shorten(text: object, most: int = 48) -> str:
    """Printable, and cut in the middle, since a label ends in its layer."""
    whole = printable(text)
    return whole if len(whole) <= most else f"{whole[: (most - 3) // 2]}...{whole[-((most - 2) // 2) :]}"


def label_of(row: Row) -> str | None:
    return shorten(row.label, 60) if row.label else None


def name_files(files: Sequence[Path]) -> list[str]:
    """Files of one name are told apart by their folders, or else by a number."""
    namesakes = Counter(file.name for file in files)
    names = [
        f"{file.absolute().parent.name}/{file.name}" if namesakes[file.name] > 1 else file.name for file in files
    ]
    repeats = Counter(names)
    return [f"{name} ({number})" if repeats[name] > 1 else name for number, name in enumerate(names, start=1)]


def count_rows(count: int) -> str:
    return f"{count} row{'s' * (count != 1)}"


def format_ms(value: float | None, digits: int = 4) -> str:
    """With that many significant digits, and no exponent."""
    if value is None:
        return "-"
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2])
    return f"{value:.{max(0, digits - 1 - exponent)}f}"


def format_ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def format_error(error: float | None) -> str:
    return "-" if error is None or math.isinf(error) else f"{error:.1%}"


def format_size(size_bytes: int) -> str:
    power = min(3, (size_bytes.bit_length() - 1) // 10)
    return f"{size_bytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
