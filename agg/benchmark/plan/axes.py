"""What each operator can be swept over, for `agg list benches`."""

from dataclasses import fields
from typing import Any

from agg.benchmark.plan.job import impls_of, is_tunable
from agg.benchmark.plan.links import LINK_NAMES
from agg.benchmark.plan.placement import PLACEMENTS
from agg.benchmark.plan.variants import VARIANTS
from agg.config.experts import MAX_EXPERTS, MAX_TOP_K
from agg.config.names import DTYPES, MAX_WORLD, operand_bytes
from agg.config.option_values import accepted_values, describe_accepted
from agg.config.options import GatherOptions, LaunchOptions
from agg.config.problem import Operator
from agg.ops.registry import OPERATORS


def describe_benches() -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "summary": op.summary,
            "impls": list(impls_of(op)),
            "tunable": is_tunable(op),
            "axes": _axes(op),
        }
        for name, op in OPERATORS.items()
    ]


def _axes(operator: Operator) -> list[dict[str, Any]]:
    unused = [
        *(operator.gemm.unused_options if operator.gemm else ()),
        *(() if operator.takes_fp8 else ["fast_accum"]),
    ]
    options = [field.name for field in fields(LaunchOptions if operator.gemm else GatherOptions)]
    cases = [_axis("shapes", "S or MxNxK")]
    if not operator.gemm:
        cases = [_axis("sizes", "a size such as 256MiB"), _choice("variant", list(VARIANTS))]
    if operator.has_experts:
        cases += [
            _axis("experts", "a multiple of world", min=1, max=MAX_EXPERTS),
            _axis("top_k", f"a whole number from 1 to {MAX_TOP_K}", "--top-k", min=1, max=MAX_TOP_K),
            _axis("routing", "uniform, zipf:S or a .npy file"),
        ]
    nodes = [_axis("nodes", "a divisor of world"), _axis("inter_link", "on solo: a rate", "--inter-link")]
    return [
        *cases,
        _choice("dtype", [dtype for dtype in DTYPES if operator.takes_fp8 or operand_bytes(dtype) > 1]),
        *([_choice("epilogue", list(operator.epilogues))] if operator.epilogues else []),
        _axis("world", f"a whole number from 1 to {MAX_WORLD}", min=1, max=MAX_WORLD),
        *(nodes if operator.spans_nodes else []),
        _choice("placement", list(PLACEMENTS)),
        _axis("link", f"on solo: {LINK_NAMES}, a rate or a log"),
        _axis("link_latency", "on a rate-limited link: a time such as 2.5us", "--link-latency"),
        *(_option(option) for option in options if option not in unused),
    ]


def _axis(name: str, accepts: str, flag: str | None = None, **limits: Any) -> dict[str, Any]:
    return {"name": name, "flag": flag or f"--{name}", "accepts": accepts, **limits}


def _choice(name: str, values: list[str]) -> dict[str, Any]:
    return _axis(name, "one of " + ", ".join(values), values=values)


def _option(name: str) -> dict[str, Any]:
    accepted = accepted_values(name)
    limits: dict[str, Any] = {"min": accepted[0], "max": accepted[-1]}
    return _axis(
        name,
        describe_accepted(name),
        "--option",
        **limits if isinstance(accepted, range) else {"values": list(accepted)},
    )
