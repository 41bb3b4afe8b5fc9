"""A sweep as its user asked for it, before any device has been seen."""

from dataclasses import dataclass, replace

from agg.plan.links import Link
from agg.plan.options import OptionValue
from agg.plan.shapes import Shape


@dataclass(frozen=True)
class Given:
    """An option's value, the kind of place that it came from, and how it was written there."""

    value: OptionValue | tuple[OptionValue, ...]  # a tuple is a list to sweep over
    source: str
    origin: str
    remedy: str = ""  # more to say if the device refuses the value

    def choices(self) -> list["Given"]:
        if not isinstance(self.value, tuple):
            return [self]
        return [replace(self, value=value, origin=f"{str(value).lower()} in {self.origin}") for value in self.value]


@dataclass(frozen=True)
class RowRequest:
    id: str
    shape: Shape
    given: dict[str, Given]
    variant: str | None = None
    label: str | None = None


@dataclass(frozen=True)
class Method:
    """Counts left as None are chosen from the row's own speed."""

    warmup: int | None = None
    iters: int | None = None
    check_calls: int = 0
    timeout_s: float = 60.0


@dataclass(frozen=True)
class Job:
    op: str
    dtype: str
    placement: str
    link: Link
    world: int
    impls: tuple[str, ...]
    method: Method
    rows: tuple[RowRequest, ...]
    trace: bool = False

    def link_for(self, shape: Shape) -> Link:
        return self.link.at(shape.gathered_bytes(self.op))

    @property
    def processes(self) -> int:
        return 1 if self.placement == "solo" else self.world
