"""The size of a GEMM."""

from typing import NamedTuple

from agg.config.names import ELEMENT_BYTES


class Shape(NamedTuple):
    """M is over all ranks and N is per rank, or for gemm-rs K is."""

    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def shard_bytes(self, world: int) -> int:
        return self.m // world * self.k * ELEMENT_BYTES

    def received_bytes(self, world: int) -> int:
        return (world - 1) * self.shard_bytes(world)
