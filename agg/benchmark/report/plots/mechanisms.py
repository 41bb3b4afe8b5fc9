"""The mechanisms side by side, where a shape ran with more than one."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from agg.benchmark.records.results import Row
from agg.benchmark.report.labels import Setup, option_lines
from agg.benchmark.report.plots.by_shape import QUANTITIES, Chart, draw_chart
from agg.benchmark.report.plots.curves import alike_but_for_the_split, comm_sms, other_swept_options
from agg.benchmark.report.plots.figures import tick_lines
from agg.benchmark.report.plots.marks import MECHANISM_STYLES, Quantity, Series, reference_ms
from agg.config.backends import SMS

Contest = dict[str, Row]  # each mechanism's fastest row


def mechanism_contests(rows: Sequence[Row]) -> list[Contest]:
    contests = [
        {row.mechanism: row for row in sorted(alike, key=lambda row: -(row.median_ms("fused") or 0))}
        for alike in alike_but_for_the_split(rows)
    ]
    return [contest for contest in contests if len(contest.keys() & MECHANISM_STYLES.keys()) > 1]


def draw_mechanisms(setup: Setup, contests: Sequence[Contest]) -> Figure:
    """Against the limit, which puts shapes of any size on one scale. Without one, the times themselves."""
    rows = [row for contest in contests for row in contest.values()]
    series = [
        Series(label, "fused", [contest.get(mechanism) for contest in contests], colour, marker)
        for mechanism, (label, colour, marker) in MECHANISM_STYLES.items()
        if any(mechanism in contest for contest in contests)
    ]
    others, firsts = other_swept_options(rows), [next(iter(contest.values())) for contest in contests]
    chart = Chart(setup.lines, [_tick(contest, others) for contest in contests], series, firsts)
    if not all(map(reference_ms, rows)):
        return draw_chart(chart, QUANTITIES[0])
    what = "fused time over gemm alone" if setup.link == "none" else "limit ratio"
    return draw_chart(chart, Quantity("mechanisms", f"{what}, lower is better", _over_reference))


def _over_reference(row: Row, ms: float) -> float:
    return ms / (reference_ms(row) or ms)


def _tick(contest: Contest, others: Sequence[str]) -> str:
    row = contest.get(SMS) or next(iter(contest.values()))
    split = [f"split: {comm_sms(row)} SMs"] if SMS in contest else []
    return "\n".join([str(row.shape), *tick_lines(row), *option_lines(row, others), *split])
