"""What a trace says about a call: where the SMs' time went, and what bounds it."""

from collections import defaultdict
from collections.abc import Sequence

from agg.benchmark.records.results import Row
from agg.benchmark.records.trace import PULLING, Span, comm_ctas
from agg.config.backends import SM90, SMS
from agg.ops.registry import operator_of

# Of all the SMs' time, a loss this large is the one to blame.
_NOTABLE = 0.06
# The link is full when it needs this much of the time that the pulls took.
_LINK_FULL = 0.85


def time_shares(spans: Sequence[Span]) -> dict[str, float]:
    """Each activity's share of the SMs' time. `idle` is the rest: after a CTA's end, or before its start."""
    whole_us = max(span.end_us for span in spans) * len({span.cta for span in spans})
    shares: dict[str, float] = defaultdict(float)
    for span in spans:
        shares[span.activity] += (span.end_us - span.start_us) / whole_us
    shares["idle"] = max(0.0, 1 - sum(shares.values()))
    return {activity: round(share, 4) for activity, share in shares.items()}


def find_bound(spans: Sequence[Span], link_ms: float | None) -> str:
    """`link_ms` is the link's own time for the gather, where there is a link."""
    shares = defaultdict(float, time_shares(spans))
    end_us = max(span.end_us for span in spans)
    pulls = [span for span in spans if span.activity in PULLING]
    pulled_us = max((span.end_us for span in pulls), default=0.0)
    if pulls and (shares["wait"] > _NOTABLE or pulled_us > 0.9 * end_us):
        pulling_us = pulled_us - min(span.start_us for span in pulls)
        return "link" if link_ms and link_ms * 1000 > _LINK_FULL * pulling_us else "too few comm SMs"
    never_computed = comm_ctas(spans) - {span.cta for span in spans if span.activity == "compute"}
    starts_us = {span.cta: span.start_us for span in reversed(spans)}
    unused = len(never_computed) / len(starts_us) * (1 - pulled_us / end_us)
    late = sum(starts_us.values()) / len(starts_us) / end_us
    losses = {
        "too many comm SMs": shares["link"] + unused,
        "SMs started late": late,
        "last wave": shares["idle"] - unused - late,
    }
    worst = max(losses, key=losses.__getitem__)
    return worst if losses[worst] > _NOTABLE else "compute"


def find_scatter_bound(spans: Sequence[Span], link_ms: float | None) -> str:
    """As `find_bound`, for GEMM + reduce-scatter, in which the communication comes last."""
    end_us = max(span.end_us for span in spans)
    computed_us = max((span.end_us for span in spans if span.activity == "compute"), default=0.0)
    if end_us - computed_us > _NOTABLE * end_us:
        return "link" if link_ms and link_ms * 1000 > _LINK_FULL * end_us else "too few comm SMs"
    shares = defaultdict(float, time_shares(spans))
    if max(shares["wait"], shares["idle"]) <= _NOTABLE:
        return "compute"
    return "too many comm SMs" if shares["wait"] > shares["idle"] else "last wave"


def find_warps_bound(spans: Sequence[Span], link_ms: float | None, scatters: bool) -> str:
    """Where a trace does not show who communicates, as with spare warps. All waiting then counts as the link's."""
    shares = defaultdict(float, time_shares(spans))
    end_us = max(span.end_us for span in spans)
    computed_us = max((span.end_us for span in spans if span.activity == "compute"), default=0.0)
    behind = 1 - computed_us / end_us if scatters else shares["wait"]
    if behind > _NOTABLE or (link_ms and link_ms * 1000 > _LINK_FULL * end_us):
        return "link"
    # After its last tile a CTA of a reduce-scatter waits for the others' partial sums.
    return "last wave" if shares["idle"] + shares["wait"] * scatters > _NOTABLE else "compute"


def bound_of(row: Row, spans: Sequence[Span]) -> str:
    operator = operator_of(row.op)
    scatters = operator.collective != "gather" and not operator.dispatches
    if row.mechanism != SMS or (row.nodes > 1 and row.options.get("backend") == SM90):
        return find_warps_bound(spans, row.link_ms, scatters)
    return (find_scatter_bound if scatters else find_bound)(spans, row.link_ms)
