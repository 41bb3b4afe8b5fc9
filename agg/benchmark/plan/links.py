"""The link that a user names, gives as a rate, or brings as a log of nccl-tests' all_gather_perf."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from agg.benchmark.plan.nccl_log import NcclLog, read_gather_log
from agg.config.links import DEFAULT_LATENCY_US, MODELLED_BYTES_PER_S, NETWORK_BYTES_PER_S, Link
from agg.errors import BadInput

_RATE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([MmGgTt])([Bb])(?:/[sS]|ps)")
_UNITS = {"M": 1e6, "G": 1e9, "T": 1e12}
LOGGED_LINK = "nccl-tests"
# `gpus` uses whatever joins the GPUs; ranks that share one device have no link.
_FIXED_LINKS = {"gpus": Link("p2p"), "shared": Link("none"), "cpu": Link("none")}
_NAMED_LINKS = {name: Link(name, MODELLED_BYTES_PER_S.get(name)) for name in ("hbm", "host", *MODELLED_BYTES_PER_S)}
LINK_NAMES = ", ".join(_NAMED_LINKS)


@dataclass(frozen=True, kw_only=True)
class LoggedLink(Link):
    """Has a rate of its own for each size."""

    log: NcclLog

    def at(self, gathered_bytes: int) -> Link:
        rate = round(self.log.rate_at(gathered_bytes))
        return Link(self.name, rate, self.nodes, self.inter_bytes_per_s, self.latency_us)


def is_built_in(text: str) -> bool:
    """Whether `text` is a link's name or a rate, and so not a file's."""
    names = (*_NAMED_LINKS, *(link.name for link in _FIXED_LINKS.values()))
    return text.strip().lower() in names or bool(_RATE.fullmatch(text.strip()))


def choose_link(placement: str, text: str | None) -> Link:
    if placement != "solo":
        fixed = _FIXED_LINKS[placement]
        if text is not None and text.strip().lower() != fixed.name:
            raise BadInput(
                f"Link {text!r} needs the solo placement, and this run's is {placement}. "
                f"Use --placement solo, or --link {fixed.name}."
            )
        return fixed
    written = "nvlink4" if text is None else text.strip()
    if written.lower() in _NAMED_LINKS:
        return _NAMED_LINKS[written.lower()]
    rate = _RATE.fullmatch(written)
    if not rate and os.path.exists(written):
        return LoggedLink(LOGGED_LINK, log=read_gather_log(Path(written)))
    if not rate or float(rate[1]) == 0:
        raise BadInput(
            f"Unknown link {text!r}. Use {LINK_NAMES}, a positive rate such as 50GB/s, "
            "or the path of a log from nccl-tests' all_gather_perf."
        )
    return _limited_to(rate)


def across_nodes(link: Link, placement: str, nodes: int, inter_link: str | None) -> Link:
    if inter_link is None:
        return replace(
            link, nodes=nodes, inter_bytes_per_s=NETWORK_BYTES_PER_S if placement == "solo" and nodes > 1 else None
        )
    if placement != "solo" or nodes == 1:
        raise BadInput(
            f"--inter-link {inter_link} models the network between nodes. Add --placement solo and --nodes."
        )
    rate = _RATE.fullmatch(inter_link.strip())
    if not rate or float(rate[1]) == 0:
        raise BadInput(f"--inter-link cannot be {inter_link!r}. Use one GPU's rate to other nodes, as in 50GB/s.")
    return replace(link, nodes=nodes, inter_bytes_per_s=_limited_to(rate).rate_limited_bytes_per_s)


def _limited_to(rate: re.Match[str]) -> Link:
    number, prefix = rate[1], rate[2].upper()
    if rate[3] == "b" and (rate[2].isupper() or rate[0].endswith("ps")):
        raise BadInput(
            f"Link {rate[0]!r} may be in bits. If so write {float(number) / 8:g}{prefix}B/s; B is bytes."
        )
    return Link(f"{number}{prefix}B/s", float(number) * _UNITS[prefix])


# Keyboards give the micro sign or the Greek letter, and `casefold` makes both the second.
_NS_PER_UNIT = {"ns": 1, "us": 1000, "\N{GREEK SMALL LETTER MU}s": 1000, "ms": 1_000_000}
_LATENCY = re.compile(rf"([0-9]{{1,9}}(?:\.[0-9]{{0,9}})?|\.[0-9]{{1,9}})\s*({'|'.join(_NS_PER_UNIT)})?")
_MOST_MS = 100


def with_latency(link: Link, text: str | None) -> Link:
    is_modelled = link.is_rate_limited or isinstance(link, LoggedLink)
    if text is None:
        return replace(link, latency_us=DEFAULT_LATENCY_US) if is_modelled else link
    latency_us = _parse_latency_us(text)
    if latency_us and not is_modelled:
        raise BadInput(
            f"--link-latency {text.strip()} is for a rate-limited link, and this run's link is {link.name}. "
            "Leave it out, or use --placement solo with a link such as nvlink4 or 50GB/s."
        )
    return replace(link, latency_us=latency_us)


def _parse_latency_us(text: str) -> float:
    """To the nanosecond, so that one latency is one number in whichever unit it is written."""
    found = _LATENCY.fullmatch(text.strip().casefold())
    if not found or (float(found[1]) and not found[2]):
        raise BadInput(f"--link-latency cannot be {text!r}. Use 0, or a number with ns, us or ms, as in 2.5us.")
    latency_ns = round(float(found[1]) * _NS_PER_UNIT[found[2] or "ns"])
    if latency_ns > _MOST_MS * _NS_PER_UNIT["ms"]:
        raise BadInput(f"--link-latency {text.strip()} is out of range. Use 0 to {_MOST_MS}ms.")
    return latency_ns / 1000
