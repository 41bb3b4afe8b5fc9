"""The guests of one row: prepared, checked and timed like the rest, and dropped one by one as they fail."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from agg.benchmark.guests.blame import Turns
from agg.benchmark.guests.loading import PluginRun
from agg.benchmark.measure.fused_trial import FusedTrial
from agg.benchmark.measure.stopwatch import Reading, Stopwatch, WaitsForDevice
from agg.benchmark.measure.trial import Trial, preparer
from agg.benchmark.plan.job import Job
from agg.comm.bootstrap import START_GRACE_S, GivenUp
from agg.errors import AggError, Unavailable, first_line

_LONGEST_MESSAGE = 300
# A quarter of a second at 2 GHz.
_PROBE_CYCLES = 500_000_000


class Guests:
    """Collective. `calls`, `skipped` and `faults` are the same on every rank."""

    def __init__(self, job: Job, trial: Trial, turns: Turns, barred: Mapping[str, str]) -> None:
        self._trial, self._fabric, self._turns = trial, trial.fabric, turns
        self._names = [name for name in job.guests if name not in barred]
        self._plugins = {one.name: PluginRun(one, trial) for one in job.plugins if isinstance(trial, FusedTrial)}
        self.calls: dict[str, Callable[[], Any]] = {}
        self.skipped: dict[str, str] = {}
        self.faults = {name: barred[name] for name in job.guests if name in barred}

    def prepare(self) -> None:
        """The trial's operands must have been drawn."""
        for name in self._names:
            self._attempt(name, partial(self._prepare, name))

    def _prepare(self, name: str) -> None:
        plugin = self._plugins.get(name)
        self.calls[name] = plugin.prepare() if plugin else getattr(self._trial, preparer(name))()

    def check(self, when: str) -> None:
        if self.calls:
            expected = self._trial.draw()
            for name in list(self.calls):
                self._attempt(name, partial(self._check, name, expected, when))

    def _check(self, name: str, expected: torch.Tensor, when: str) -> str | None:
        if plugin := self._plugins.get(name):
            plugin.refill()
        returned = self.calls[name]()
        self._fabric.synchronize()
        _, fault = plugin.judge(returned, expected) if plugin else self._trial.judge(name, returned, expected)
        return fault and f"{fault} on rank {self._fabric.rank} {when}."

    def timed_calls(self) -> dict[str, Callable[[], object]]:
        """A plug-in that waits for the GPU would wait for ever behind the start line, and is marked as such."""
        waiting: set[str] = set()

        def probe(name: str) -> None:
            torch.cuda._sleep(_PROBE_CYCLES)
            (slept := torch.cuda.Event()).record()
            self.calls[name]()
            waiting.update([name] if slept.query() else [])

        if self._fabric.device.type == "cuda" and (
            plugins := [name for name in self.calls if name in self._plugins]
        ):
            for name in plugins:
                self._attempt(name, partial(probe, name))
            waiting.update(*self._fabric.bootstrap.exchange(list(waiting), "try its plug-ins"))
        calls = {name: partial(self._timed, name) for name in self.calls}
        return {name: WaitsForDevice(call) if name in waiting else call for name, call in calls.items()}

    def _timed(self, name: str) -> object:
        """In mid-round the peers cannot be told, so this ends the workers."""
        try:
            return self.calls[name]()
        except (Exception, SystemExit) as error:
            self._turns.explain(reason := f"{self._raised(error)} while it was timed")
            raise AggError(f"{name} {reason}.") from None

    def _attempt(self, name: str, action: Callable[[], str | None]) -> None:
        """`action` returns a fault. The ranks go on without the guest if all come back, and else are ended."""
        self._fabric.settle(f"get ready for {name}")
        skipped = fault = None
        with self._turns.watched(), self._turns.take(name):
            try:
                fault = action()
            except Unavailable as reason:
                skipped = _said(reason)
                self._turns.explain(f"was unavailable on rank {self._fabric.rank} alone")
            except GivenUp:
                raise
            except (Exception, SystemExit) as error:
                self._turns.explain(self._raised(error))
                fault = f"{name} {self._raised(error)}."
            self._fabric.synchronize()
            outcomes = self._fabric.bootstrap.exchange((skipped, fault), f"finish with {name}", START_GRACE_S)
        skipped, fault = (next(filter(None, by_rank), None) for by_rank in zip(*outcomes, strict=True))
        if fault or skipped:
            self.calls.pop(name, None)
            (self.faults if fault else self.skipped)[name] = str(fault or skipped)

    def _raised(self, error: BaseException) -> str:
        return f"raised {type(error).__name__} on rank {self._fabric.rank}: {_said(error)}"


def _said(error: BaseException) -> str:
    return first_line(error)[:_LONGEST_MESSAGE].rstrip(".").encode(errors="replace").decode() or "no reason given"


class NotingStopwatch:
    """Takes a turn to queue each call and one to wait for it, both outside the time that is measured."""

    def __init__(self, stopwatch: Stopwatch, turns: Turns, guest_calls: Mapping[str, Callable[[], object]]) -> None:
        self.cache, self.close = stopwatch.cache, stopwatch.close
        self._stopwatch, self._turns = stopwatch, turns
        self._guests = {id(call): name for name, call in guest_calls.items()}

    def time(self, call: Callable[[], object]) -> Reading:
        guest = self._guests.get(id(call))
        with self._turns.take(guest):
            reading = self._stopwatch.time(call)

        def read() -> float:
            with self._turns.take(guest):
                return reading()

        return read
