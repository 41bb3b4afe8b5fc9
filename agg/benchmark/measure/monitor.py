"""The GPU's clocks, power and throttling during the timed calls."""

import statistics
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from agg.benchmark.placements.nvml import NvmlGpu
from agg.benchmark.polling import polling

_GAP_S = 0.01
# Fewer readings of one implementation say more about their moments than about it.
_FEWEST_READINGS = 5


class _Reading(NamedTuple):
    impl: str | None
    sm_clock_mhz: float | None
    memory_clock_mhz: float | None
    power_w: float | None
    throttle_reasons: list[str] | None


class Monitor:
    """Without a GPU it reads nothing, and all its answers are empty."""

    def __init__(self, gpu: NvmlGpu | None) -> None:
        self._gpu = gpu
        self._readings: list[_Reading] = []
        self.running: str | None = None  # the implementation whose end the host is waiting for

    def watching(self) -> AbstractContextManager[None]:
        """From a thread, since a query can take milliseconds, for which the GPU must not run dry."""
        return polling(self.read, _GAP_S) if self._gpu else nullcontext()

    def read(self) -> None:
        if gpu := self._gpu:
            readings = self._readings  # a restart meanwhile drops this one too
            readings.append(
                _Reading(
                    self.running, gpu.sm_clock_mhz(), gpu.memory_clock_mhz(), gpu.power_w(), gpu.throttle_reasons()
                )
            )

    def restart(self) -> None:
        self._readings = []

    def sm_clock_mhz(self) -> float | None:
        """The median since the restart."""
        return _median(reading.sm_clock_mhz for reading in self._readings)

    def sm_clock_mhz_during(self, impl: str) -> float | None:
        clocks_mhz = [reading.sm_clock_mhz for reading in self._readings if reading.impl == impl]
        return _median(clocks_mhz) if len(clocks_mhz) >= _FEWEST_READINGS else None

    def state(self) -> dict[str, Any]:
        """Those fields of a `GpuState` that are known."""
        readings = list(self._readings)
        reasons = [reading.throttle_reasons for reading in readings if reading.throttle_reasons is not None]
        fields = {
            "sm_clock_mhz": self.sm_clock_mhz(),
            "lowest_sm_clock_mhz": min(filter(None, (reading.sm_clock_mhz for reading in readings)), default=None),
            "memory_clock_mhz": _median(reading.memory_clock_mhz for reading in readings),
            "power_w": _median(reading.power_w for reading in readings),
            "throttle_reasons": sorted(set().union(*reasons)) if reasons else None,
        }
        return {name: value for name, value in fields.items() if value is not None}


def _median(values: Iterable[float | None]) -> float | None:
    known = list(filter(None, values))
    return round(statistics.median(known), 1) if known else None
