"""Rounds of timed calls: every implementation once per round, in an order that is shuffled alike on all ranks."""

import random
import secrets
import time
from collections.abc import Callable, Mapping

from agg.benchmark.measure.monitor import Monitor
from agg.benchmark.measure.stopwatch import Reading, Stopwatch
from agg.comm.bootstrap import Bootstrap

Calls = Mapping[str, Callable[[], object]]


class Rounds:
    """Collective. Its public attributes are the same on every rank, so all decide alike from them.

    A round is read only after the next is queued, so the device never runs dry and its clock never recovers.
    """

    def __init__(self, calls: Calls, stopwatch: Stopwatch, bootstrap: Bootstrap, monitor: Monitor) -> None:
        self._calls, self._stopwatch, self._bootstrap, self._monitor = calls, stopwatch, bootstrap, monitor
        self._shuffler = random.Random(bootstrap.from_rank_zero(lambda: secrets.randbits(62), "start timing"))
        self._started_s = time.perf_counter()
        self._unread: dict[str, Reading] = {}
        self._unshared_ms: dict[str, list[float]] = {name: [] for name in calls}
        self.count = 0  # queued so far; the last is unread until `finish`
        self.elapsed_s = 0.0
        self.sm_clocks_mhz: list[float | None] = [None] * bootstrap.size  # each rank's, since its monitor's restart
        self.by_rank_ms: list[dict[str, list[float]]] = [
            {name: [] for name in calls} for _ in range(bootstrap.size)
        ]

    def run(self, count: int) -> None:
        for _ in range(count):
            order = self._shuffler.sample(list(self._calls), len(self._calls))
            self._read({name: self._stopwatch.time(self._calls[name]) for name in order})
        self.count += count
        self._share()

    def finish(self) -> None:
        self._read({})
        self._share()

    def slowest_ms(self, first_round: int) -> dict[str, list[float]]:
        """For each implementation, the slowest rank's time in each round that has been read."""
        return {
            name: list(map(max, zip(*(rank[name][first_round:] for rank in self.by_rank_ms), strict=True)))
            for name in self._calls
        }

    def _read(self, queued: dict[str, Reading]) -> None:
        for name, read in self._unread.items():
            self._monitor.running = name
            # To the nanosecond, which is finer than any timer here.
            self._unshared_ms[name].append(max(round(read(), 6), 1e-6))
        self._monitor.running = None
        self._unread = queued

    def _share(self) -> None:
        own = (time.perf_counter() - self._started_s, self._monitor.sm_clock_mhz(), self._unshared_ms)
        elapsed_s, clocks_mhz, new_ms = zip(*self._bootstrap.exchange(own, "finish its timed calls"), strict=True)
        self.elapsed_s, self.sm_clocks_mhz = max(elapsed_s), list(clocks_mhz)
        for name, unshared_ms in self._unshared_ms.items():
            unshared_ms.clear()
            for known, new in zip(self.by_rank_ms, new_ms, strict=True):
                known[name] += new[name]
