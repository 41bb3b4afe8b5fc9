"""The results format. Fields may be added; none is removed or changes its meaning.

The descriptions become the JSON Schema and the tables in docs/results-format.md.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, computed_field, field_validator

from agg.benchmark.plan.job import COPIES
from agg.benchmark.records.intervals import relative_error
from agg.config.backends import with_backend
from agg.config.links import Link
from agg.config.shape import Shape
from agg.ops.registry import OPERATORS, operator_of

FORMAT = 1
COLLECTIVES = tuple(dict.fromkeys(operator.collective for operator in OPERATORS.values()))
# The implementations that multiply nothing.
GATHERS = (*COLLECTIVES, *COPIES)

Extent = Annotated[int, Field(gt=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Milliseconds = Annotated[float, Field(ge=1e-9, le=1e12)]
Latency = Annotated[float, Field(ge=0, le=1e9)]
Positive = Annotated[float, Field(ge=1e-9, le=1e21)]


def _optional(description: str, **limits: Any) -> Any:
    return Field(default=None, description=description, **limits)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)


class Timing(Record):
    """One implementation's times."""

    median_ms: Milliseconds = Field(description="The median of the samples.")
    interval_ms: list[Milliseconds] | None = _optional(
        "Its 95% confidence interval; under six samples, their range.", min_length=2, max_length=2
    )
    rank_medians_ms: list[Milliseconds] | None = _optional("Each rank's own median.")
    slowest_rank: int | None = _optional("The rank with the largest of those.")
    sm_clock_mhz: Positive | None = _optional("That rank's median SM clock during these calls.")
    energy_mj: Positive | None = _optional("One GPU's energy for a call, averaged over the ranks.")
    includes_host: bool | None = _optional("Whether the call waited for the GPU, so that the host's work counts.")
    samples_ms: list[Milliseconds] | None = _optional("Each round's slowest rank, in order.", min_length=1)

    @property
    def error(self) -> float | None:
        """The median's relative error at 95%. None without samples, and infinite for one."""
        return relative_error(self.samples_ms) if self.samples_ms else None

    @property
    def rank_count(self) -> int:
        return len(self.rank_medians_ms or ())

    @property
    def times_ms(self) -> list[float]:
        """The samples, or the median from a file that has none."""
        return self.samples_ms or [self.median_ms]


class RowMethod(Record):
    """How a row was timed."""

    warmup: int | None = _optional("Untimed rounds.")
    warmup_end: str | None = _optional("Why they ended: `fixed`, `steady` or `budget`.")
    iters: int | None = _optional("Timed rounds.")
    iters_end: str | None = _optional("Why they ended: `fixed`, `tight` or `budget`.")
    check_calls: int = Field(default=0, description="Calls checked back to back.")
    timeout_s: float = Field(default=60.0, description="The longest wait for a peer.")
    cache: str | None = _optional("The L2 cache before each call: `cold`, or `uncontrolled` on `cpu`.")


class GpuState(Record):
    """What NVML said of one rank's GPU during the timed rounds."""

    rank: int = Field(description="The rank.")
    sm_clock_mhz: Positive | None = _optional("The median SM clock.")
    lowest_sm_clock_mhz: Positive | None = _optional("The lowest.")
    memory_clock_mhz: Positive | None = _optional("The median memory clock.")
    power_w: Positive | None = _optional("The median power.")
    throttle_reasons: list[str] | None = _optional("Every reason given for a lowered clock.")


class Memory(Record):
    """Rank 0's device memory."""

    workspace_bytes: int = Field(
        description="What the operator held beyond its inputs and output. Experts' tables are estimated."
    )
    carried_over_bytes: int | None = _optional("What the row left allocated, its baselines included.")


class TraceSummary(Record):
    """Rank 0's traced call."""

    file: str = Field(description="The Chrome trace, from the results file's folder.")
    bound: str = Field(description="What bounds the call.")
    sm_time_shares: dict[str, float] = Field(
        description="The SMs' time by activity: `stage`, `copy`, `put`, `compute`, `sum`, `idle`, and the waits "
        "`link` (for the rate-limited link), `wait` (for data) and `align` (for the wave)."
    )


class Row(Record):
    """One shape with one set of options."""

    id: str = Field(description="Unique in the file.")
    label: str | None = _optional("The model and layer that the shape came from.")
    model: str | None = _optional("That model's name.")
    layer: str | None = _optional("That layer's name.")
    blocks: Extent | None = _optional("How many of the model's blocks have that layer.")
    guess: str | None = _optional("What agg assumed of that model, where it does not know its family or a size.")
    tokens: Extent | None = _optional("The tokens asked for. A larger `m` means that they were padded to it.")
    phase: str | None = _optional("The layer's `forward`, `input-gradient` or `weight-gradient` product.")
    op: str = Field(description="As `--op` names it; for a weight's gradient, `ag-wgrad` or `wgrad`.")
    variant: str | None = _optional("The gather's variant.")
    epilogue: str | None = _optional("`rmsnorm` where a residual and that norm follow the all-reduce.")
    m: Extent = Field(description="Rows of A over all ranks; for `gemm-rs`, of the ranks' outputs together.")
    n: Extent = Field(description="Columns of one rank's output; with `experts`, an expert's width.")
    k: Extent = Field(
        description="Columns of A, or with `experts` hidden; for `gemm-rs` and `gemm-ar`, of a rank's slice."
    )
    experts: Extent | None = _optional("The experts of all ranks, for `dispatch-gemm`, `gemm-combine` and `moe`.")
    top_k: Extent | None = _optional("How many of them a token chooses.")
    gated: bool | None = _optional("Whether a `dispatch-gemm` multiplies by gate and up, and applies SiLU.")
    routing: str | None = _optional("`uniform`, `zipf:S`, or the name of a file of recorded ids.")
    routing_seed: int | None = _optional("What the ids were drawn from, unless they were recorded.", ge=0)
    routing_ids: str | None = _optional("Recorded ids: tokens × `top_k` little-endian int16, as zlib in base64.")
    routing_digest: str | None = _optional("The first 16 digits of the ids' SHA-256, drawn or recorded.")
    imbalance: Positive | None = _optional("The busiest rank's rows over the mean of all ranks. 1 is even.")
    expert_imbalance: Positive | None = _optional("The same for the busiest expert.")
    expert_rows: Count | None = _optional("The busiest rank's rows: one for each token and chosen expert there.")
    link_bytes: Count | None = _optional("Over that rank's link: each token of a peer once, or for `moe` twice.")
    dtype: str = Field(description="`bf16`, `fp16`, `fp8` or `fp8-tensor`.")
    world: Extent = Field(description="The number of ranks.")
    nodes: Extent = Field(default=1, description="The nodes that they are on, real or declared.")
    placement: str = Field(description="`gpus`, `shared`, `solo` or `cpu`.")
    link: str = Field(description="As `--link` names it; `nccl-tests` for a log, `p2p` on `gpus`, else `none`.")
    link_bytes_per_s: Annotated[float, Field(ge=1e-3, le=1e21)] | None = _optional("A rate-limited link's rate.")
    link_latency_us: Latency | None = _optional("Its latency, which `link_ms` leaves out. Absent means none.")
    inter_bytes_per_s: Positive | None = _optional("One GPU's rate on a modelled network between nodes.")
    options: dict[str, Any] = Field(
        description="Every option's value, with `auto` resolved. One that the operator ignores has a fixed value. "
        "Without `backend` and `mechanism`, a row is `portable` and `sms`."
    )
    option_sources: dict[str, str] = Field(description="Where each came from.")
    method: RowMethod = Field(default=RowMethod(), description="A RowMethod.")
    status: Literal["planned", "ok", "failed"] = Field(description="`ok`, `failed`, or `planned` in a dry run.")
    same_as: str | None = _optional("The id of an identical row, whose measurement this one shares.")
    error: str | None = _optional("Why the row failed.")
    flags: list[str] | None = _optional("Cautions: `noisy`, `unsteady`, `clocks differ`, `throttled`.")
    launched: dict[str, int] | None = _optional("CTAs by their first role, as rank 0's kernel counted them.")
    crossed_bytes: int | None = _optional("What one call sent between nodes, as all ranks' kernels counted it.")
    rel_error: float | None = _optional("The worst error of agg's kernel, on any rank and in any check.")
    memory: Memory | None = _optional("A Memory.")
    skipped: dict[str, str] | None = _optional("Why each implementation that could not run did not.")
    faults: dict[str, str] | None = _optional("How each plug-in or `async-tp` failed. The row's other times hold.")
    timings: dict[str, Timing] | None = _optional("A Timing per implementation.")
    gpu_states: list[GpuState] | None = _optional("A GpuState per rank.")
    peak_tflops: Positive | None = _optional("The dense peak of one rank's SMs at the maximum clock.")
    trace: TraceSummary | None = _optional("A TraceSummary.")
    # Earlier versions gave rows without a link this figure too, and a file keeps what it holds.
    stored_efficiency: float | None = Field(default=None, validation_alias="overlap_efficiency", exclude=True)

    @field_validator("stored_efficiency")
    @classmethod
    def _unless_computed(cls, value: float | None, info: ValidationInfo) -> float | None:
        return value if info.data.get("link") == "none" or info.data.get("world") == 1 else None

    @property
    def shape(self) -> Shape:
        return Shape(self.m, self.n, self.k)

    @property
    def mechanism(self) -> str:
        return str(with_backend(self.options)["mechanism"])

    @property
    def gathered_bytes(self) -> int:
        if self.experts:
            return self.link_bytes or 0
        return operator_of(self.op).travelling_bytes(self.shape, self.dtype)

    @property
    def crossings(self) -> int:
        return operator_of(self.op).crossings

    @property
    def flops(self) -> int:
        """One rank's. With experts the busiest's, or a mean one's in a file that does not say."""
        if not self.top_k:
            return self.shape.flops
        rows = self.m * self.top_k // self.world if self.expert_rows is None else self.expert_rows
        return self.shape._replace(m=rows).flops * (operator_of(self.op).matrices + bool(self.gated))

    @property
    def mixture(self) -> tuple[int | None, int | None, bool]:
        """What the shape leaves unsaid of a layer of experts."""
        return self.experts, self.top_k, bool(self.gated)

    @property
    def has_link(self) -> bool:
        """Without one there is nothing to hide, and so no overlap to figure or to advise on."""
        return self.link != "none" and self.world > 1

    def as_link(self) -> Link:
        return Link(
            self.link, self.link_bytes_per_s, self.nodes, self.inter_bytes_per_s, self.link_latency_us or 0.0
        )

    def timing(self, impl: str) -> Timing | None:
        """None for an implementation that was not timed, and for every one of a failed row."""
        return (self.timings or {}).get(impl) if self.status == "ok" else None

    def median_ms(self, impl: str) -> float | None:
        timing = self.timing(impl)
        return timing.median_ms if timing else None

    def tflops_at(self, ms: float) -> float:
        return self.flops / ms / 1e9

    def gb_per_s_at(self, ms: float) -> float:
        """All that is gathered, the own shard included, over the time."""
        return self.gathered_bytes / ms / 1e6

    def _medians_ms(self, gathers: bool) -> dict[str, float]:
        impls = (impl for impl in self.timings or {} if (impl in GATHERS) == gathers)
        return {impl: ms for impl in impls if (ms := self.median_ms(impl))}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def padded_tokens(self) -> int | None:
        """The rows that were added to `tokens`, as a server adds them, so that the ranks divide `m`."""
        return self.m - self.tokens if self.tokens and self.m > self.tokens else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def link_ms(self) -> float | None:
        """Bytes received over the rate of a rate-limited link's slower level, or a real link's fastest gather."""
        if self.link == "none" or self.status != "ok" or (not self.gathered_bytes and self.link_bytes is None):
            return None
        if self.link_bytes_per_s and self.link_bytes is not None:
            return self.link_bytes / self.link_bytes_per_s * 1000
        if self.link_bytes_per_s:
            return (
                self.as_link().rate_limited_s(self.crossings * self.gathered_bytes / self.world, self.world) * 1000
            )
        return min(self._medians_ms(gathers=True).values(), default=None)

    @property
    def limit_ms(self) -> float | None:
        """The time of perfect overlap at cuBLAS's speed."""
        gemm, link = self.median_ms("gemm"), self.link_ms
        return max(gemm, link) if gemm and link is not None else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def limit_ratio(self) -> float | None:
        """fused / max(gemm, link time). 1 is perfect overlap at cuBLAS's speed."""
        fused, limit = self.median_ms("fused"), self.limit_ms
        return fused / limit if fused and limit else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup(self) -> float | None:
        """serial / fused."""
        fused, serial = self.median_ms("fused"), self.median_ms("serial")
        return serial / fused if fused and serial else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def exposed_comm_ms(self) -> float | None:
        """fused − gemm."""
        fused, gemm = self.median_ms("fused"), self.median_ms("gemm")
        return fused - gemm if fused and gemm else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def overlap_efficiency(self) -> float | None:
        """1 − (fused − gemm) / (serial − gemm), as Flux defines it. Absent without a link or a slower serial."""
        if not self.has_link:
            return self.stored_efficiency
        exposed, gemm, serial = self.exposed_comm_ms, self.median_ms("gemm"), self.median_ms("serial")
        return 1 - exposed / (serial - gemm) if exposed is not None and gemm and serial and serial > gemm else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def tflops(self) -> dict[str, float] | None:
        """2·M·N·K over the time, per rank, for each implementation that multiplies. Experts count `expert_rows`."""
        return {impl: self.tflops_at(ms) for impl, ms in self._medians_ms(gathers=False).items()} or None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def share_of_peak(self) -> float | None:
        """The fused kernel's TFLOP/s over `peak_tflops`."""
        fused = (self.tflops or {}).get("fused")
        return fused / self.peak_tflops if fused and self.peak_tflops else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def algbw_gb_per_s(self) -> dict[str, float] | None:
        """As nccl-tests defines it: the size of A, or of a partial product, over each collective's time."""
        return {impl: self.gb_per_s_at(ms) for impl, ms in self._medians_ms(gathers=True).items()} or None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def busbw_gb_per_s(self) -> dict[str, float] | None:
        """algbw × (world − 1) / world, and twice that for an all-reduce. With experts, both count `link_bytes`."""
        rates = self.algbw_gb_per_s
        if self.experts:
            return rates
        return rates and {
            impl: rate * self.crossings * (self.world - 1) / self.world for impl, rate in rates.items()
        }


class Results(Record):
    """A results file."""

    format: int = Field(default=FORMAT, description="The format's version.")
    created: str | None = _optional("When the sweep started, in ISO 8601.")
    environment: dict[str, Any] = Field(description="Hardware, versions and settings.")
    rows: list[Row] = Field(description="A Row each, in the sweep's order.")
