"""An operator on a shape, a link and a device: all that the best options depend on, and their choice."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agg.config import backends
from agg.config.backends import COPY_ENGINE, PORTABLE, SM90, SM90_ARCH, SM_COUNTS, SMS, with_one_order_of_sums
from agg.config.device import FP8_ARCH, DeviceSpec
from agg.config.exchange_layout import MOST_INBOX_BYTES
from agg.config.experts import Experts
from agg.config.links import Link
from agg.config.names import ELEMENT_BYTES, operand_bytes
from agg.config.options import LaunchOptions
from agg.config.shape import Shape
from agg.config.tiles import TILE_EDGES
from agg.config.triton_releases import KNOWN, installed_triton, knows_triton
from agg.errors import BadInput

ALL_REDUCE, ALL_TO_ALL = "all-reduce", "all-to-all"
_LEAST_FP8_STEP = 32
# Tuned for one mechanism, these say nothing about another.
_OF_A_MECHANISM = ("mechanism", *SM_COUNTS, "rejoin", "chunk_kib")

# From the given options to all that a back end uses.
Defaults = Callable[["Problem", dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class Gemm:
    """Of an operator with a GEMM in its kernel, which can then be traced and tuned."""

    defaults: Mapping[str, Defaults]  # for each back end that it has
    least_tile_edge: int = TILE_EDGES[0]  # on the portable back end
    unused_options: Mapping[str, Any] = field(default_factory=dict)  # at the values that its rows store
    unused_on_portable: Mapping[str, Any] = field(default_factory=dict)  # beside those
    splits_sms_on_sm90: bool = True  # otherwise only spare warps communicate there
    widest_exact_fp8_tile: int = TILE_EDGES[-1]  # on sm90, where exact sums take a second accumulator
    takes_copy_engine: bool = False

    def unused_on(self, backend: str) -> dict[str, Any]:
        return {**self.unused_options, **(self.unused_on_portable if backend == PORTABLE else {})}


@dataclass(frozen=True, kw_only=True)
class Operator:
    """An operator's rules: all that planning knows of it."""

    name: str
    title: str = field(compare=False)
    collective: str  # "gather", "reduce-scatter", "all-reduce" or "all-to-all"
    travels: str  # "k" or "n": the width of the rows that cross the link; "" if none do
    divides: str = "n"  # "n" or "k": the extent of a layer that the ranks divide
    takes_fp8: bool = False
    spans_nodes: bool = False
    epilogues: tuple[str, ...] = ()  # that a sweep can add
    # Of a mixture of experts, whose shape is tokens over all ranks × an expert's width × hidden.
    dispatches: bool = False
    combines: bool = False
    gemm: Gemm | None = field(default=None, compare=False)

    @property
    def summary(self) -> str:
        if self.dispatches and self.combines:
            return f"{self.title} in two launches"
        return f"{self.title} in one launch" if self.gemm else self.title

    @property
    def has_experts(self) -> bool:
        return self.collective == ALL_TO_ALL

    @property
    def matrices(self) -> int:
        """The weights of N × K that a row is multiplied by. A whole layer has gate, up and down."""
        return 3 if self.dispatches and self.combines else 1

    @property
    def crossings(self) -> int:
        """How often (world − 1) / world of the travelling bytes must cross a rank's link."""
        return 2 if self.collective == ALL_REDUCE or (self.dispatches and self.combines) else 1

    def row_multiple(self, world: int) -> int:
        """What M must be a multiple of."""
        return 1 if self.collective == ALL_REDUCE else world

    def travelling_bytes(self, shape: Shape, dtype: str) -> int:
        """Of the whole matrix: A, the N columns of it that the gather alone takes, or a partial product."""
        element_bytes = operand_bytes(dtype) if self.collective == "gather" else ELEMENT_BYTES
        return shape.m * getattr(shape, self.travels) * element_bytes if self.travels else 0


class Problem(NamedTuple):
    operator: Operator
    shape: Shape
    dtype: str
    world: int
    placement: str
    link: Link
    device: DeviceSpec  # one rank's part
    sm90_fault: str | None = None  # why Triton failed to build its Hopper kernel, if it has
    experts: Experts | None = None  # where the operator has them

    @property
    def op(self) -> str:
        return self.operator.name

    @property
    def gemm(self) -> Gemm:
        assert self.operator.gemm, f"{self.op} has no GEMM"
        return self.operator.gemm

    @property
    def shard_bytes(self) -> int:
        return self.operator.travelling_bytes(self.shape, self.dtype) // self.world

    @property
    def is_fp8(self) -> bool:
        return operand_bytes(self.dtype) == 1

    def check_supported(self) -> None:
        operator = self.operator
        if self.is_fp8 and not operator.takes_fp8:
            raise BadInput("FP8 is for ag-gemm and gemm-rs only. Use bf16 or fp16.")
        if self.is_fp8 and self.device.arch < FP8_ARCH:
            raise BadInput(f"{self.device.name} is sm_{self.device.arch}, and FP8 needs sm_{FP8_ARCH}. Use bf16.")
        if self.link.nodes > 1 and (self.is_fp8 or not operator.spans_nodes):
            what = "FP8" if self.is_fp8 else operator.title
            raise BadInput(f"{what} works within one node, and these ranks are on {self.link.nodes}. Use one node.")
        if self.experts:
            self.experts.check(self.world)

    @property
    def why_not_sm90(self) -> str | None:
        """None if the sm90 back end can run this."""
        if self.placement == "cpu":
            return "runs only on a GPU, and this is the CPU"
        if self.device.arch != SM90_ARCH:
            return f"needs sm_{SM90_ARCH}, and {self.device.name} is sm_{self.device.arch}"
        if self.link.nodes > 1 and not self.operator.spans_nodes:
            return f"works within one node, and these ranks are on {self.link.nodes}"
        if not knows_triton():
            return f"needs Triton {KNOWN}, and this one is {installed_triton()}"
        if self.sm90_fault:
            return f"is not usable here. {self.sm90_fault}"
        return None if SM90 in self.gemm.defaults else f"has no {self.operator.title}"

    @property
    def why_not_copy_engine(self) -> str | None:
        if not self.gemm.takes_copy_engine:
            return f"can only copy whole shards as they are, and {self.operator.title} adds or picks what it sends"
        if self.link.nodes > 1:
            return f"needs peer pointers, which stop at the node, and these ranks are on {self.link.nodes} nodes"
        return None

    def check_backend(self, options: Mapping[str, Any]) -> None:
        """Of some or all of the options."""
        backends.check_mechanism(options)
        if options.get("mechanism") == COPY_ENGINE and (reason := self.why_not_copy_engine):
            raise BadInput(f"mechanism = {COPY_ENGINE} {reason}. Leave mechanism at auto.")
        if not backends.asks_for_sm90(options):
            return
        if reason := self.why_not_sm90:
            raise BadInput(
                f"The sm90 back end, which alone has mechanism = warps, {reason}. "
                "Leave backend and mechanism at auto."
            )
        backends.check_sm90(options, operand_bytes(self.dtype))
        if self.link.nodes > 1:
            backends.check_sm90_between_nodes(options, self.link.nodes)
        if options.get("mechanism") == SMS and not self.gemm.splits_sms_on_sm90:
            raise BadInput(
                f"On the sm90 back end {self.operator.title} has no mechanism sms, and sets no SMs aside. "
                "Leave mechanism and num_comm_sms out, or use backend = portable."
            )
        widest = self.gemm.widest_exact_fp8_tile
        if self.is_fp8 and not options.get("fast_accum") and options.get("block_n", widest) > widest:
            raise BadInput(
                f"block_n = {options['block_n']} leaves {self.operator.title} no registers for exact FP8 sums. "
                f"Use {widest} or less, or fast_accum."
            )

    def check(self, options: LaunchOptions, room_bytes: int | None = None) -> None:
        """`room_bytes` is the largest shard of the workspace, by default this problem's own."""
        self.check_supported()
        self.check_backend(vars(options))
        options.check(self.device, room_bytes or self.shard_bytes, self.link.nodes, operand_bytes(self.dtype))
        if self.is_fp8 and options.block_k < _LEAST_FP8_STEP:
            raise BadInput(f"block_k = {options.block_k} is too small for FP8. Use {_LEAST_FP8_STEP} or more.")
        if options.fast_accum and not self.is_fp8:
            raise BadInput("fast_accum is for FP8. Leave it out, or use --dtype fp8.")
        title, gemm = self.operator.title, self.gemm
        if options.backend == PORTABLE and min(options.block_m, options.block_n) < gemm.least_tile_edge:
            raise BadInput(f"{title} needs a block_m and block_n of {gemm.least_tile_edge} or more.")
        for name, value in gemm.unused_on(options.backend).items():
            if getattr(options, name) != value:
                where = " on the portable back end" if name in gemm.unused_on_portable else ""
                raise BadInput(f"{name} does not apply to {title}{where}. Leave it out.")
        if options.flags_in_data:
            self.check_inbox(MOST_INBOX_BYTES)

    def check_inbox(self, inbox_bytes: int) -> None:
        """That one of this size holds all ranks' partial sums of a rank's rows."""
        if self.link.name == "host":
            raise BadInput("flags_in_data needs an inbox, and the host link has none. Leave it out.")
        if (needed := self.world * self.shard_bytes) > inbox_bytes:
            most_rows = inbox_bytes * self.shape.m // needed // self.world * self.world
            raise BadInput(
                f"flags_in_data needs an inbox of {needed:,} bytes for M = {self.shape.m} and N = {self.shape.n}, "
                f"and there is room for {inbox_bytes:,}. Leave it out"
                + (f", or keep M at most {most_rows}." if most_rows else ".")
            )


class Winner(NamedTuple):
    """What a search found for a problem."""

    options: dict[str, Any]
    searched: list[str]  # those of them that it set; the others followed as defaults
    unfused: bool = False  # whether a gather and then cuBLAS beat even these


def fill_options(problem: Problem, given: Mapping[str, Any]) -> LaunchOptions:
    """`given`, and defaults that suit it. Only what it asks of the back end is checked."""
    # A J of 0 asks for the budget to be divided.
    given = {name: value for name, value in given.items() if value or name != "num_intra_comm_sms"}
    if any(given.get(name) for name in SM_COUNTS):
        given.setdefault("mechanism", SMS)
    if given.get("batch_invariant"):
        all_reduces = problem.operator.collective == ALL_REDUCE
        given = with_one_order_of_sums(given, operand_bytes(problem.dtype), all_reduces)
    if backends.asks_for_sm90(given) or "backend" in given:
        return _fill_on(given.get("backend", SM90), problem, given)
    if problem.link.nodes == 1:
        with suppress(BadInput):
            options = _fill_on(SM90, problem, given)
            problem.check(options)
            return options
    return _fill_on(PORTABLE, problem, given)


def _fill_on(backend: str, problem: Problem, given: dict[str, Any]) -> LaunchOptions:
    gemm, given = problem.gemm, given | {"backend": backend}
    problem.check_backend(given)
    defaults = gemm.defaults[backend](problem, given)
    return LaunchOptions(**{"num_intra_comm_sms": 0, **gemm.unused_on(backend), **defaults, **given})


def choose_options(
    problem: Problem, given: Mapping[str, Any], winner: Winner | None
) -> tuple[LaunchOptions, list[str]]:
    """Checked options, and which of them are the winner's.

    Beside other values than its own, a winner gives only what its search set, and the rest follows as defaults.
    It is for one M, so it gives nothing beside `batch_invariant`.
    """
    if winner and not given.get("batch_invariant"):
        with suppress(BadInput):
            options = fill_options(problem, {**_tuned_beside(given, winner), **given})
            problem.check(options)
            return options, [
                name for name, _ in vars(options).items() & winner.options.items() if name not in given
            ]
    options = fill_options(problem, given)
    problem.check(options)
    return options, []


def _tuned_beside(given: Mapping[str, Any], winner: Winner) -> dict[str, Any]:
    won = backends.as_given(winner.options)
    if given.items() <= won.items():
        return won
    if given.get("backend", won["backend"]) != won["backend"]:
        raise BadInput("The winner is for another back end.")
    mechanism = given.get("mechanism", SMS if any(given.get(name) for name in SM_COUNTS) else won["mechanism"])
    dropped = () if mechanism == won["mechanism"] else _OF_A_MECHANISM
    return {name: won[name] for name in ("backend", *winner.searched) if name in won and name not in dropped}
