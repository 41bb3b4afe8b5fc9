"""Checking and timing variants on the ranks, so that a bad one leaves them in step."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from agg.benchmark.measure.fused_trial import FusedTrial
from agg.benchmark.measure.monitor import Monitor
from agg.benchmark.measure.stopwatch import Reading, Stopwatch
from agg.benchmark.measure.timing import measure
from agg.benchmark.operators.registry import TRIALS
from agg.benchmark.plan.job import Job, Method
from agg.benchmark.plan.resolve import PlannedRow
from agg.benchmark.records.intervals import relative_error
from agg.benchmark.records.tuning import Final
from agg.benchmark.tune.faults import Fault
from agg.comm.bootstrap import COMPILE_GRACE_S
from agg.comm.fabric import Fabric
from agg.config.options import LaunchOptions
from agg.errors import AggError, BadKernel, KernelTimeout, first_line
from agg.kernels.launch import Launch
from agg.kernels.protocol.instructions import INTERPRETED
from agg.ops.ag_gemm.unfused import prepare_gather_then_multiply

# A short run is about this long, within these counts of rounds.
_SHORT_MS, _FEWEST_ROUNDS, _MOST_ROUNDS = 100, 5, 25
# A rank whose kernel has given up must still have time to wait for the others to do so.
_KERNEL_SHARE_OF_TIMEOUT = 0.25


class _Forgiving:
    """Leaves a timeout to be found afterwards, when all ranks can learn of it together."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch, self.cache, self.close = stopwatch, stopwatch.cache, stopwatch.close

    def time(self, call: Callable[[], object]) -> Reading:
        reading = self._stopwatch.time(call)

        def read() -> float:
            try:
                return reading()
            except KernelTimeout:
                return 1.0

        return read


class Evaluator:
    """One shape's operands. Every method is collective, and raises a `Fault` on all ranks or on none."""

    def __init__(self, job: Job, row: PlannedRow, fabric: Fabric, stopwatch: Stopwatch) -> None:
        self._job, self._row, self._fabric, self._stopwatch = job, row, fabric.with_link(row.link), stopwatch
        self._open()

    def _open(self) -> None:
        job, kind = self._job, TRIALS[self._job.op]
        self._fabric.abort_flag.rearm(job.method.timeout_s * _KERNEL_SHARE_OF_TIMEOUT)
        self._workspace = kind.open_workspace(self._row, self._fabric)
        self._trial: FusedTrial = kind(self._row, self._workspace)
        self._expected = self._trial.draw()
        self._launches: dict[LaunchOptions, Launch] = {}

    def close(self) -> None:
        self._workspace.close()
        del self._trial, self._expected, self._launches, self._workspace
        if self._fabric.device.type == "cuda":
            torch.cuda.empty_cache()

    def short_run(self, options: LaunchOptions, base: LaunchOptions) -> tuple[float, float]:
        """Check a variant, and return its median and its ratio to the base."""
        launches = self._checked(options), self._launches.get(base) or self._checked(base)
        rounds = self._interleave(launches, 1)
        if not INTERPRETED:
            count = min(max(_FEWEST_ROUNDS, math.ceil(_SHORT_MS / sum(rounds[0]))), _MOST_ROUNDS)
            rounds = self._interleave(launches, count)
        ratio = statistics.median(own_ms / base_ms for own_ms, base_ms in rounds)
        return round(statistics.median(own_ms for own_ms, _ in rounds), 7), round(ratio, 5)

    def final(self, finalists: Sequence[LaunchOptions], method: Method) -> list[Final]:
        """Time them by a sweep's method, and check them again on new operands. The first is the base."""
        finals = self._race([self._launches.get(one) or self._checked(one) for one in finalists], method)
        self._expected = self._trial.draw()
        for options in finalists:
            self._checked(options)
        return finals

    def unfused_final(self, winner: LaunchOptions, method: Method) -> Final:
        """Of an all-gather + GEMM as the operators would run it unfused, with `winner` as its base."""
        trial = self._trial
        unfused = self._right(lambda: prepare_gather_then_multiply(*trial.operands, trial.out, trial.workspace))
        return self._race([self._checked(winner), unfused], method)[1]

    def _race(self, launches: Sequence[Launch], method: Method) -> list[Final]:
        fabric, calls = self._fabric, {str(index): launch for index, launch in enumerate(launches)}
        measured = measure(
            calls, _Forgiving(self._stopwatch), fabric.bootstrap, method, fabric.device.type, Monitor(None)
        )
        self._attempt(fabric.synchronize, "finish the final")
        samples_ms = [timing.times_ms for timing in measured.timings.values()]
        return [paired_with_base(own_ms, samples_ms[0]) for own_ms in samples_ms]

    def _checked(self, options: LaunchOptions) -> Launch:
        launch = self._right(lambda: self._trial.fused_call(options).bind())
        self._launches[options] = launch
        return launch

    def _right(self, bind: Callable[[], Launch]) -> Launch:
        trial, fabric = self._trial, self._fabric
        bound: list[Launch] = []

        def poison() -> None:
            trial.poison("fused")
            fabric.synchronize()

        def run() -> str | None:
            bound[0]()
            fabric.synchronize()
            return trial.judge("fused", None, self._expected)[1]

        self._attempt(lambda: bound.append(bind()), "compile a variant", 0 if INTERPRETED else COMPILE_GRACE_S)
        self._attempt(poison, "get ready to check a variant")
        for rank, wrong in enumerate(self._attempt(run, "check a variant")):
            if wrong:
                self._renew()
                raise Fault(f"Wrong result: {wrong} on rank {rank}.")
        return bound[0]

    def _interleave(self, launches: Sequence[Launch], count: int) -> list[list[float]]:
        """Each round's times on the slowest rank. The order alternates."""

        def run() -> list[list[float]]:
            turns = [-1 if index % 2 else 1 for index in range(count)]
            readings = [[self._stopwatch.time(launch) for launch in launches[::turn]][::turn] for turn in turns]
            return [[max(read(), 1e-6) for read in pair] for pair in readings]

        by_rank = self._attempt(run, "time a variant")
        return [list(map(max, zip(*pairs, strict=True))) for pairs in zip(*by_rank, strict=True)]

    def _attempt(self, body: Callable[[], Any], what: str, grace_s: float = 0.0) -> list[Any]:
        """Every rank's value of `body`."""
        value, fault = None, None
        try:
            value = body()
            self._fabric.synchronize()
        except BadKernel as error:
            fault = Fault(str(error), ran=False)
        except KernelTimeout as error:
            fault = Fault(str(error), fatal=not self._fabric.abandon())
        except AggError:
            raise
        except Exception as error:  # after most errors, CUDA serves this process no more
            reason = first_line(error)
            fault = Fault(f"Rank {self._fabric.rank} crashed: {reason}.", fatal=True)
        own = value, vars(fault) if fault else None
        values, reports = zip(*self._fabric.bootstrap.exchange(own, what, grace_s), strict=True)
        if faults := [Fault(**report) for report in reports if report]:
            worst = max(faults, key=lambda fault: fault.fatal)
            if worst.ran and not worst.fatal:
                self._renew()
            raise worst
        return list(values)

    def _renew(self) -> None:
        """A variant that went wrong may have left anything in the workspace."""
        self._fabric.abort_flag.rearm(self._job.method.timeout_s)
        self.close()
        self._open()


def paired_with_base(samples_ms: list[float], base_ms: list[float]) -> Final:
    """Round by round, so that a drifting clock cancels."""
    ratios = [own / base for own, base in zip(samples_ms, base_ms, strict=True)]
    error = relative_error(ratios)
    return Final(
        median_ms=round(statistics.median(samples_ms), 7),
        ratio=round(statistics.median(ratios), 5),
        error=round(error, 5) if math.isfinite(error) else None,
        samples_ms=samples_ms,
    )
