"""What a search tries: steps, each of which varies some options around the best variant so far."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agg.benchmark.plan.job import Given
from agg.benchmark.plan.settings import combine, give
from agg.benchmark.plan.sweep_file import as_toml, read_toml
from agg.benchmark.tune.sm90_steps import SM90_STEPS
from agg.config.backends import SM90
from agg.config.option_values import AUTO, OPTION_NAMES
from agg.config.options import TILE_OPTIONS, LaunchOptions
from agg.config.problem import Problem
from agg.config.tiles import most_split_parts
from agg.errors import BadInput

MAX_VARIANTS = 10_000

Change = dict[str, Any]
Step = Callable[[Problem, LaunchOptions], list[Change]]

_TILES = (
    (128, 256, 64), (256, 128, 64), (128, 256, 32), (128, 128, 64), (128, 128, 128),
    (64, 256, 64), (64, 128, 64), (64, 128, 128), (128, 64, 128), (64, 64, 128),
)  # fmt: skip


def _cross(**values: Iterable[Any]) -> list[Change]:
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def _tiles(problem: Problem, best: LaunchOptions) -> list[Change]:
    """Each starts from the defaults that suit it."""
    return [
        dict.fromkeys(OPTION_NAMES, AUTO)
        | {"block_m": m, "block_n": n, "block_k": k * 2 if problem.is_fp8 else k, "num_stages": stages}
        for stages in (4, 6, 5, 3)
        for m, n, k in _TILES
    ]


def _code(problem: Problem, best: LaunchOptions) -> list[Change]:
    return _cross(num_warps=(4, 8), opt_level=(3, 2, 1))


def _copy(problem: Problem, best: LaunchOptions) -> list[Change]:
    count = best.num_comm_sms
    counts = (count, count + 2, count - 2, count + 4, count - 4, count + 8, count // 2, 2 * count)
    return _cross(
        chunk_kib=[min(max(16, best.chunk_kib * quarters // 4), 8192) for quarters in (4, 2, 8, 1)],
        num_comm_sms=[count for count in counts if 0 < count < problem.device.sm_count],
    )


def _last_wave(problem: Problem, best: LaunchOptions) -> list[Change]:
    most = most_split_parts(best.block_m, best.block_n, problem.shard_bytes)
    totals = [min(most, problem.device.sm_count * elevenths // 11) for elevenths in (10, 20, 5)]
    return [{"split_tiles": 0, "split_parts": 1}] + [
        {"split_tiles": total // parts, "split_parts": parts, "taper_parts": taper}
        for total in totals
        for parts in (2, 3, 4, 6)
        for taper in (True, False)
        if total >= parts
    ]


def _order(problem: Problem, best: LaunchOptions) -> list[Change]:
    return _cross(lockstep=(best.lockstep, not best.lockstep), group_m=(2, 4, 8, 16, 32))


def _start(problem: Problem, best: LaunchOptions) -> list[Change]:
    comm_ctas = best.roles(problem.link.nodes).comm_ctas
    others = problem.device.sm_count - comm_ctas
    helpers = [min(others, count) for count in (0, comm_ctas, 4 * comm_ctas, others)]
    return _cross(rejoin=(True, False), stage_helpers=helpers)


# Those that need no compiling come first, so that a small budget is spent on runs.
_PORTABLE_STEPS = (_copy, _last_wave, _order, _start, _tiles, _code, _copy, _last_wave)


def _where_it_applies(step: Step) -> Step:
    """A variant that sm90 cannot take is rejected, where `auto` would move it to the portable back end."""

    def changes(problem: Problem, best: LaunchOptions) -> list[Change]:
        unused, kept = problem.gemm.unused_options, {"backend": SM90} if best.backend == SM90 else {}
        return [
            {name: its for name, its in change.items() if name not in unused} | kept
            for change in step(problem, best)
        ]

    return changes


@dataclass(frozen=True)
class Space:
    """A user's values, crossed in one step; or with none, the default steps."""

    values: Mapping[str, Given] | None = None

    def steps(self, backend: str) -> tuple[Step, ...]:
        """For a search whose base is on `backend`."""
        if self.values is not None:
            return (self._crossed,)
        return tuple(map(_where_it_applies, SM90_STEPS if backend == SM90 else _PORTABLE_STEPS))

    def _crossed(self, problem: Problem, best: LaunchOptions) -> list[Change]:
        """A space that leaves the tile alone keeps the base's, which might otherwise shrink to fit its stages."""
        values, arch = self.values or {}, problem.device.arch
        tile = {name: getattr(best, name) for name in TILE_OPTIONS if values.keys().isdisjoint(TILE_OPTIONS)}
        return [tile | {name: given.on(arch).value for name, given in chosen.items()} for chosen in combine(values)]

    def on(self, arch: int) -> dict[str, list[Any]]:
        """Refuses a value that has no branch for `arch`."""
        values = self.values or {}
        return {name: [choice.on(arch).value for choice in given.choices()] for name, given in values.items()}

    def as_text(self) -> dict[str, list[str]] | None:
        if self.values is None:
            return None
        return {name: [as_toml(choice.value) for choice in given.choices()] for name, given in self.values.items()}


def read_space(path: Path) -> Space:
    with read_toml(path, "search space") as document:
        table = document["options"] if list(document) == ["options"] else document
        if not isinstance(table, dict) or not table:
            raise BadInput("no option is set. Add a list of values, as in num_stages = [3, 4, 5].")
        values = dict(give(name, its, "space", f"{name} = {as_toml(its)}", True) for name, its in table.items())
        if len(values) < len(table):
            raise BadInput("an option is set twice. Keep one.")
        count = math.prod(len(given.choices()) for given in values.values())
        if count > MAX_VARIANTS:
            raise BadInput(f"the lists make {count:,} variants, and the limit is {MAX_VARIANTS:,}. Shorten them.")
    return Space(values)
