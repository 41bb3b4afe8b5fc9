"""The results format. Fields may be added; none is removed or changes its meaning."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

from agg.plan.names import ELEMENT_BYTES
from agg.plan.shapes import Shape

FORMAT = 1

Extent = Annotated[int, Field(gt=0, lt=2**31)]
Milliseconds = Annotated[float, Field(ge=1e-9, le=1e12)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)


class Timing(Record):
    median_ms: Milliseconds
    samples_ms: list[Milliseconds] = Field(min_length=1)


class RowMethod(Record):
    warmup: int | None = None
    iters: int | None = None
    check_calls: int = 0
    timeout_s: float = 60.0
    cache: str | None = None


class Memory(Record):
    workspace_bytes: int
    carried_over_bytes: int | None = None


class TraceSummary(Record):
    file: str  # from the results file's folder
    bound: str
    sm_time_shares: dict[str, float]  # by activity


class Row(Record):
    id: str
    op: str
    variant: str | None = None
    m: Extent
    n: Extent
    k: Extent
    dtype: str
    world: Extent
    placement: str
    link: str
    link_bytes_per_s: Annotated[float, Field(ge=1e-3, le=1e21)] | None = None
    options: dict[str, Any]
    option_sources: dict[str, str]
    method: RowMethod = RowMethod()
    status: Literal["planned", "ok", "failed"]
    error: str | None = None
    launched: dict[str, int] | None = None
    rel_error: float | None = None
    memory: Memory | None = None
    skipped: dict[str, str] | None = None  # why each implementation that could not run did not
    timings: dict[str, Timing] | None = None
    trace: TraceSummary | None = None

    @property
    def shape(self) -> Shape:
        return Shape(self.m, self.n, self.k)

    @property
    def gathered_bytes(self) -> int:
        """The gather alone takes N of A's K columns."""
        return self.m * (self.n if self.op == "gather" else self.k) * ELEMENT_BYTES

    def median_ms(self, impl: str) -> float | None:
        """None for an implementation that was not timed, and for every one of a failed row."""
        timing = (self.timings or {}).get(impl)
        return timing.median_ms if timing and self.status == "ok" else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def link_ms(self) -> float | None:
        """Bytes over the rate on a paced link, else the fastest gather measured."""
        if self.link == "none" or self.status != "ok":
            return None
        if self.link_bytes_per_s:
            return self.gathered_bytes * (self.world - 1) // self.world / self.link_bytes_per_s * 1000
        return min(filter(None, map(self.median_ms, ("gather", "copy"))), default=None)

    @property
    def limit_ms(self) -> float | None:
        """The time of perfect overlap at cuBLAS's speed."""
        gemm, link = self.median_ms("gemm"), self.link_ms
        return max(gemm, link) if gemm and link is not None else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def limit_ratio(self) -> float | None:
        fused, limit = self.median_ms("fused"), self.limit_ms
        return fused / limit if fused and limit else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup(self) -> float | None:
        fused, serial = self.median_ms("fused"), self.median_ms("serial")
        return serial / fused if fused and serial else None


class Results(Record):
    format: int = FORMAT
    created: str | None = None
    environment: dict[str, Any]
    rows: list[Row]
