"""The link that a user names, gives as a rate, or brings as a log of nccl-tests' all_gather_perf."""

import bisect
import math
import os
import re
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from agg.config.links import DEFAULT_LATENCY_US, MODELLED_BYTES_PER_S, NETWORK_BYTES_PER_S, Link
from agg.errors import BadInput
from agg.files import read_text

# What srun --label and mpirun --tag-output put before each line, and a terminal's colours.
_DECORATION = re.compile(r"^ *[0-9]+: |^\[[^\]\n]*\]<std(?:out|err)>:|\x1b\[[0-9;]*m", re.MULTILINE)
# size, count, type, [redop, [root,]] and then time, algbw, busbw and the errors of the out-of-place call.
_ROW = re.compile(
    r"^\s*(?P<size>[0-9]{1,18})\s+[0-9]+\s+[a-z]\w*(?:\s+(?P<redop>[a-z]+))?(?:\s+-1)?"
    r"\s+[0-9.e+]+\s+(?P<algbw>[0-9]{1,9}\.[0-9]+)\s+(?P<busbw>[0-9]{1,9}\.[0-9]+)\s+\S"
)
# A run may be split into groups that each gather for themselves, and reports the first.
_RANK = re.compile(r"^\s*#\s+Rank\s+([0-9]{1,9})\s+(?:Group\s+0\s|Pid)", re.MULTILINE)
_PROGRAM = re.compile(r"Collective test starting: (\w+)")
_WRONG = re.compile(r"Out of bounds values *: *[0-9]+ FAILED")
_REMEDY = "Name the output of nccl-tests' all_gather_perf on two or more ranks."


@dataclass(frozen=True)
class NcclLog:
    path: Path
    ranks: int | None
    sizes_bytes: tuple[int, ...]  # ascending
    rates_bytes_per_s: tuple[float, ...]

    def rate_at(self, size_bytes: int) -> float:
        """Linear in the logarithm of the size, and level beyond the log's ends."""
        sizes, rates = self.sizes_bytes, self.rates_bytes_per_s
        above = bisect.bisect_right(sizes, size_bytes)
        if above in (0, len(sizes)):
            return rates[max(0, above - 1)]
        share = math.log(size_bytes / sizes[above - 1]) / math.log(sizes[above] / sizes[above - 1])
        return rates[above - 1] + share * (rates[above] - rates[above - 1])

    def warnings(self, world: int, sizes_bytes: dict[str, int]) -> list[str]:
        """For a sweep whose shapes gather `sizes_bytes`."""
        found = []
        if self.ranks not in (None, world):
            found.append(f"{self.path} is from {self.ranks} ranks and this sweep has {world}: the rate may differ.")
        low, high = self.sizes_bytes[0], self.sizes_bytes[-1]
        if outside := [shape for shape, size in sizes_bytes.items() if not low <= size <= high]:
            found.append(
                f"{self.path} covers {low:,} to {high:,} bytes. The gathered size of {', '.join(outside)} is "
                "outside that range, and takes the rate of its nearest end."
            )
        return found


def read_nccl_log(path: Path) -> NcclLog:
    text = _DECORATION.sub("", read_text(path, "nccl-tests log"))
    if others := [name for name in _PROGRAM.findall(text) if not name.startswith("all_gather")]:
        raise BadInput(f"{path} holds output of {others[0]}. {_REMEDY}")
    # The smallest sizes round to no bandwidth at all.
    rows = [row for row in map(_ROW.match, text.splitlines()) if row and int(row["size"]) and float(row["busbw"])]
    if not rows:
        raise BadInput(f"{path} has no all-gather with a bus bandwidth above 0. {_REMEDY}")
    if any(row["redop"] not in (None, "none") or float(row["busbw"]) > float(row["algbw"]) for row in rows):
        raise BadInput(f"{path} is the log of a reduction. {_REMEDY}")
    by_size: dict[int, list[float]] = {}
    for row in rows:
        by_size.setdefault(int(row["size"]), []).append(float(row["busbw"]) * 1e9)
    sizes = sorted(by_size)
    counts = sorted({len(set(_RANK.findall(run))) for run in text.split("# Using devices")} - {0})
    if len(counts) > 1:
        raise BadInput(f"{path} holds runs on {counts[0]} and on {counts[-1]} ranks. Keep the one for this sweep.")
    if _WRONG.search(text):
        raise BadInput(f"{path} is from a run that gathered wrong values. Mend that, and name a new log.")
    rates = tuple(statistics.median(by_size[size]) for size in sizes)
    return NcclLog(path, counts[0] if counts else _ranks_from(rows), tuple(sizes), rates)


def _ranks_from(rows: list[re.Match[str]]) -> int | None:
    """For a log cut from its heading. busbw is algbw × (ranks − 1) / ranks, each rounded to two decimals."""
    algbw, busbw = max((float(row["algbw"]), float(row["busbw"])) for row in rows)
    guesses = {round(algbw / max(algbw - busbw + error, 1e-9)) for error in (-0.01, 0.01)}
    return guesses.pop() if len(guesses) == 1 else None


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
        return LoggedLink(LOGGED_LINK, log=read_nccl_log(Path(written)))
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
