"""What carries the peers' shards."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# NVLink 4 offers 450 GB/s per direction, of which an all-gather achieves about this much.
NVLINK4_BYTES_PER_S = 370e9
_PCIE5_BYTES_PER_S = 55e9
NETWORK_BYTES_PER_S = 50e9
# What an all-gather achieves per direction on each. Of the 22 to 40 GB/s reported for PCIe, the fastest is Gen 5's.
MODELLED_BYTES_PER_S = {
    "nvlink4": NVLINK4_BYTES_PER_S,
    "nvlink3": 212e9,
    "nvlink4-h800": 151e9,
    "nvlink5": 670e9,
    "pcie5": 40e9,
}
# A flag takes about 1.1 µs to cross NVLink, after a fence that waits for the data. The rest is margin.
DEFAULT_LATENCY_US = 2.5


class Measured(NamedTuple):
    """Of a real link, with the driver's copies."""

    bytes_per_s: float  # into one GPU
    latency_us: float  # what the smallest copy from a peer takes


@dataclass(frozen=True)
class Link:
    name: str
    rate_limited_bytes_per_s: float | None = None
    nodes: int = 1  # the rest is the link inside each
    inter_bytes_per_s: float | None = None  # one GPU's, on a modelled network
    latency_us: float = 0.0  # of a rate-limited link: from a peer's store to its flag being visible
    measured: Measured | None = None

    def at(self, gathered_bytes: int) -> "Link":
        """The link for a call of this size."""
        return self

    @property
    def is_rate_limited(self) -> bool:
        return bool(self.rate_limited_bytes_per_s or self.inter_bytes_per_s)

    @property
    def modelled_latency_us(self) -> float | None:
        """None on a real link, whose latency is its own."""
        return self.latency_us if self.is_rate_limited else None

    def rate_limited_s(self, shard_bytes: float, world: int) -> float:
        """What the slower rate-limited level takes for one rank's gather; 0 if none is rate-limited."""
        levels = ((world - self.nodes, self.rate_limited_bytes_per_s), (self.nodes - 1, self.inter_bytes_per_s))
        return max(shards * shard_bytes / rate if rate else 0.0 for shards, rate in levels)

    @property
    def expected_inter_bytes_per_s(self) -> float:
        """Between real nodes, a 400 Gb/s adapter per GPU."""
        return self.inter_bytes_per_s or (NETWORK_BYTES_PER_S if self.name == "p2p" else math.inf)

    @property
    def expected_bytes_per_s(self) -> float:
        """What the defaults plan for. Until real GPUs have been measured, as in a dry run, that is NVLink 4."""
        if self.measured:
            return self.measured.bytes_per_s
        real = {"p2p": NVLINK4_BYTES_PER_S, "host": _PCIE5_BYTES_PER_S}
        return self.rate_limited_bytes_per_s or real.get(self.name, math.inf)
