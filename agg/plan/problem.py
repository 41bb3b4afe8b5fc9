"""All that the best options depend on."""

from typing import Any, NamedTuple

from agg.plan.device import DeviceSpec
from agg.plan.links import Link
from agg.plan.options import LaunchOptions
from agg.plan.shapes import Shape


class Problem(NamedTuple):
    op: str
    shape: Shape
    dtype: str
    world: int
    placement: str
    link: Link
    device: DeviceSpec  # one rank's part

    def check(self, options: LaunchOptions) -> None:
        options.check(self.device, self.shard_bytes, self.link.nodes)

    @property
    def shard_bytes(self) -> int:
        return self.shape.shard_bytes(self.world)


class Winner(NamedTuple):
    """What a search found for a problem."""

    options: dict[str, Any]
    searched: list[str]  # those of them that it set; the others followed as defaults
