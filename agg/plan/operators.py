"""The registry of operators: all that the rest of agg knows about one."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from agg.plan.tiles import LEAST_SCATTER_EDGE, ONLY_GATHERING, TILE_EDGES


@dataclass(frozen=True)
class Part:
    """A function or class of an operator, by name. Some need torch, and the others need this registry."""

    name: str

    def load(self) -> Any:
        return pkgutil.resolve_name(self.name)


@dataclass(frozen=True)
class Gemm:
    """Of an operator with a GEMM in its kernel, which can then be traced and tuned."""

    defaults: Part  # from a `Problem` and the given options to all that it uses
    bound: Part  # from a trace and the link's time to what bounds the call
    least_tile_edge: int = TILE_EDGES[0]
    unused_options: Mapping[str, int] = field(default_factory=dict)  # at the values that its rows store


@dataclass(frozen=True, kw_only=True)
class Operator:
    title: str
    impls: tuple[str, ...]  # the first is agg's own kernel, which is checked even when it is not timed
    trial: Part  # a `Trial`
    memory: Part  # from a job and a shape to its `Needs`
    travels: str  # "k" or "n": the width of the rows that cross the link
    divides: str = "n"  # "n" or "k": the extent of a layer that the ranks divide
    takes_fp8: bool = False
    spans_nodes: bool = False
    gemm: Gemm | None = None
    cases: Part = Part("agg.plan.rows:gemm_cases")  # from the settings, the placement and the world size
    resolve: Part = Part("agg.plan.resolve_fused:resolve_fused")  # from a row to its options and their sources

    @property
    def summary(self) -> str:
        return f"{self.title} in one launch" if self.gemm else self.title


OPERATORS = {
    "ag-gemm": Operator(
        title="all-gather + GEMM",
        impls=("fused", "gemm", "gather", "serial", "pipelined", "async-tp", "copy"),
        trial=Part("agg.measure.ag_gemm_trial:AgGemmTrial"),
        memory=Part("agg.plan.memory:ag_gemm_needs"),
        travels="k",
        takes_fp8=True,
        spans_nodes=True,
        gemm=Gemm(Part("agg.plan.defaults:ag_gemm_defaults"), Part("agg.report.bound:find_bound")),
    ),
    "gemm-rs": Operator(
        title="GEMM + reduce-scatter",
        impls=("fused", "gemm", "reduce-scatter", "serial", "pipelined", "async-tp"),
        trial=Part("agg.measure.gemm_rs_trial:GemmRsTrial"),
        memory=Part("agg.plan.memory:gemm_rs_needs"),
        travels="n",
        divides="k",
        gemm=Gemm(
            Part("agg.plan.scatter_defaults:scatter_defaults"),
            Part("agg.report.bound:find_scatter_bound"),
            LEAST_SCATTER_EDGE,
            ONLY_GATHERING,
        ),
    ),
    "gather": Operator(
        title="the all-gather alone",
        impls=("copy", "gather"),
        trial=Part("agg.measure.gather_trial:GatherTrial"),
        memory=Part("agg.plan.memory:gather_needs"),
        travels="n",
        spans_nodes=True,
        cases=Part("agg.plan.rows:gather_cases"),
        resolve=Part("agg.plan.resolve_gather:resolve_gather"),
    ),
}


def operator_of(op: str) -> Operator:
    """A results file may name one that this release lacks. Its rows are then read as plain transfers."""
    return OPERATORS.get(op, OPERATORS["gather"])


def gemm_of(op: str) -> Gemm:
    gemm = OPERATORS[op].gemm
    assert gemm, f"{op} has no GEMM"
    return gemm
