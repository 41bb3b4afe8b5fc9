"""Reading the bus bandwidth by size from a log of nccl-tests' all_gather_perf."""

import bisect
import math
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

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
