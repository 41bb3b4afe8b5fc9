"""The GPU's clocks, power and throttling, read as timed calls end."""

import statistics
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from agg.fabric.nvml import NvmlGpu

# Readings of one implementation are at least this far apart, and take at most this share of the host's time.
_LEAST_GAP_S, _MOST_SHARE = 0.05, 0.01


class _Reading(NamedTuple):
    impl: str
    sm_clock_mhz: float | None
    memory_clock_mhz: float | None
    power_w: float | None
    throttle_reasons: list[str]


class Monitor:
    """Without a GPU it reads nothing, and all its answers are empty."""

    def __init__(self, gpu: NvmlGpu | None) -> None:
        self._gpu = gpu
        self._readings: list[_Reading] = []
        self._due_s: dict[str, float] = {}

    def call_ended(self, impl: str) -> None:
        gpu, started_s = self._gpu, time.perf_counter()
        if gpu and started_s >= self._due_s.get(impl, 0):
            self._readings.append(
                _Reading(impl, gpu.sm_clock_mhz(), gpu.memory_clock_mhz(), gpu.power_w(), gpu.throttle_reasons())
            )
            self._due_s[impl] = started_s + max(_LEAST_GAP_S, (time.perf_counter() - started_s) / _MOST_SHARE)

    def restart(self) -> None:
        self._readings.clear()
        self._due_s.clear()

    def sm_clock_mhz(self, impl: str | None = None) -> float | None:
        """The median since the restart, for one implementation or for all."""
        return _median(reading.sm_clock_mhz for reading in self._readings if impl in (None, reading.impl))

    def state(self) -> dict[str, Any] | None:
        """The fields of a `GpuState`."""
        readings = self._readings
        if not readings:
            return None
        return {
            "sm_clock_mhz": self.sm_clock_mhz(),
            "lowest_sm_clock_mhz": min(filter(None, (reading.sm_clock_mhz for reading in readings)), default=None),
            "memory_clock_mhz": _median(reading.memory_clock_mhz for reading in readings),
            "power_w": _median(reading.power_w for reading in readings),
            "throttle_reasons": sorted({reason for reading in readings for reason in reading.throttle_reasons}),
        }


def _median(values: Iterable[float | None]) -> float | None:
    known = list(filter(None, values))
    return round(statistics.median(known), 1) if known else None
