"""A GPU's peak rate of multiplication."""

import re
from typing import NamedTuple

from agg.config.device import DeviceSpec
from agg.errors import BadInput

# Dense 16-bit FLOPs with fp32 sums. On other architectures the rate differs between models of GPU.
_FLOPS_PER_SM_CLOCK = {80: 2048, 90: 4096, 100: 8192}
_LOWEST_MHZ, _HIGHEST_MHZ = 100, 10_000


class MaxClock(NamedTuple):
    mhz: float
    source: str


def parse_max_clock(value: object, source: str) -> MaxClock:
    found = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*(?:mhz)?\s*", str(value).lower())
    if not found or not _LOWEST_MHZ <= float(found[1]) <= _HIGHEST_MHZ:
        raise BadInput(
            f"The maximum clock cannot be {value!r}. Use MHz from {_LOWEST_MHZ} to {_HIGHEST_MHZ}, "
            "as in --max-clock-mhz 1980."
        )
    return MaxClock(float(found[1]), source)


def clock_from_flag(text: str | None) -> MaxClock | None:
    return None if text is None else parse_max_clock(text, "flag")


def peak_tflops(device: DeviceSpec, clock: MaxClock) -> float | None:
    flops = _FLOPS_PER_SM_CLOCK.get(device.arch)
    return flops and device.sm_count * flops * clock.mhz / 1e6
