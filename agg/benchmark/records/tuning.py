"""What `agg tune` writes. Fields may be added; none is removed or changes its meaning."""

from typing import Any, Literal

from pydantic import Field

from agg.benchmark.records.results import Extent, Latency, Milliseconds, Positive, Record
from agg.config.shape import Shape

KIND = "tuning"
TUNING_FORMAT = 1
# A gain under this is put down to chance, however tight the samples: it does not hold from run to run.
_LEAST_GAIN = 0.01


class Final(Record):
    """A finalist's times, interleaved with the base's and the other finalists'."""

    median_ms: Milliseconds = Field(description="The median of the samples.")
    ratio: Positive = Field(description="The median over the rounds of its time over the base's.")
    error: float | None = Field(description="That ratio's relative error at 95%, or null from one round.")
    samples_ms: list[Milliseconds] = Field(description="Each round's slowest rank, in order.")

    @property
    def is_ahead(self) -> bool:
        """Of the base, by more than the noise."""
        return self.error is not None and self.ratio * (1 + max(self.error, _LEAST_GAIN)) < 1


class Variant(Record):
    """One set of options. A search's first is its base, the default."""

    search: str = Field(description="The `id` of its search.")
    step: int = Field(description="The step of the search that made it; 0 for the base and an earlier winner.")
    given: dict[str, Any] = Field(description="The options that the search set.")
    options: dict[str, Any] = Field(description="Those, and the defaults that suit them.")
    status: Literal["ok", "rejected", "failed"] = Field(
        description="`ok`; `rejected` if it could not be built; `failed` if it ran and was wrong or timed out."
    )
    reason: str | None = Field(default=None, description="Why, unless it is `ok`.")
    shared_bytes: int | None = Field(default=None, description="Its shared memory, where it was compiled.")
    median_ms: Milliseconds | None = Field(default=None, description="Its time in its short run.")
    ratio: Positive | None = Field(default=None, description="That time over the base's in the same run.")
    final: Final | None = Field(default=None, description="A Final, if it was a finalist.")


class Search(Record):
    """One shape on one device."""

    id: str = Field(description="Unique in the file.")
    label: str | None = Field(default=None, description="The model and layer that the shape came from.")
    op: str = Field(description="The operator.")
    m: Extent = Field(description="Rows of A over all ranks; for `gemm-rs`, of the ranks' outputs together.")
    n: Extent = Field(description="Columns of one rank's output.")
    k: Extent = Field(description="Columns of A; for `gemm-rs`, of one rank's slice.")
    dtype: str = Field(description="The operands' type.")
    world: Extent = Field(description="The number of ranks.")
    placement: str = Field(description="The placement.")
    link: str = Field(description="The link.")
    link_bytes_per_s: Positive | None = Field(default=None, description="A rate-limited link's rate.")
    link_latency_us: Latency | None = Field(default=None, description="Its latency.")
    nodes: Extent = Field(default=1, description="The number of nodes.")
    inter_bytes_per_s: Positive | None = Field(default=None, description="A modelled network's rate.")
    device: str = Field(description="The GPU's name.")
    sm_count: Extent = Field(description="One rank's SMs.")
    kernel_version: str = Field(description="Follows the kernel's source and Triton's version.")
    status: Literal["unfinished", "finished", "out of budget", "compiled", "failed"] = Field(
        default="unfinished",
        description="`finished`, `out of budget`, `unfinished`, `compiled`, or `failed` if the base did.",
    )
    seconds: float = Field(default=0.0, description="The time that it took, compiling included.")
    untried: int = Field(default=0, description="Variants that the budget left out.")
    lone_finals: bool = Field(default=False, description="Whether finalists run one by one, after a crash.")
    winner: dict[str, Any] | None = Field(default=None, description="The options that went to the cache.")
    unfused: Final | None = Field(
        default=None, description="A Final of a gather and then cuBLAS, with the winner as its base."
    )

    @property
    def is_faster_unfused(self) -> bool:
        return bool(self.unfused and self.unfused.is_ahead)

    @property
    def shape(self) -> Shape:
        return Shape(self.m, self.n, self.k)


class Tuning(Record):
    """The output of `agg tune`."""

    format: int = Field(default=TUNING_FORMAT, description="The format's version.")
    kind: str = Field(default=KIND, description="`tuning`.")
    created: str | None = Field(default=None, description="When it started, in ISO 8601.")
    environment: dict[str, Any] = Field(description="Hardware, versions and settings.")
    space: dict[str, list[str]] | None = Field(description="The values from `--space`, or null for the default.")
    searches: list[Search] = Field(description="A Search per shape and device.")
    variants: list[Variant] = Field(description="A Variant each, in the order that they were tried.")

    def variants_of(self, search: Search) -> list[Variant]:
        return [variant for variant in self.variants if variant.search == search.id]
