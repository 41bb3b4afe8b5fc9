"""Which options won, where a sweep ran one product with several."""

from collections.abc import Sequence

from agg.benchmark.records.results import Row
from agg.benchmark.report.labels import given_options, shorten
from agg.benchmark.report.ranking import FUSED, beats
from agg.config.backends import SMS

TIED = "(tied)"


def winning_options(winner: Row, rows: Sequence[Row]) -> str:
    """As `--option` takes them, or empty if there was no choice. `winner` is the fastest of `rows`."""
    given = dict.fromkeys(["mechanism", *(name for row in rows for name in given_options(row))])
    swept = [name for name in given if any(_value(row, name) != _value(winner, name) for row in rows)]
    if not swept or not (fused := winner.timing(FUSED)):
        return ""
    rivals = [row for row in rows if any(_value(row, name) != _value(winner, name) for name in swept)]
    tied = any((theirs := row.timing(FUSED)) and not beats(fused, theirs) for row in rivals)
    # The other mechanisms set no SMs aside, and refuse a count.
    named = [name for name in swept if winner.mechanism == SMS or not name.endswith("comm_sms")]
    return " ".join(shorten(f"{name}={_value(winner, name)}") for name in named) + f" {TIED}" * tied


def _value(row: Row, name: str) -> str:
    return row.mechanism if name == "mechanism" else str(row.options.get(name)).lower()
