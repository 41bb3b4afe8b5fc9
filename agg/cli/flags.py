"""Flags that several commands share."""

from typing import Annotated

from typer import Option

from agg.benchmark.plan.links import LINK_NAMES
from agg.benchmark.plan.models.lookup import PRESETS
from agg.cli.numbers import seconds, whole_number
from agg.config.links import DEFAULT_LATENCY_US
from agg.config.names import split_list

Shapes = Annotated[
    list[str] | None,
    Option(
        metavar="LIST",
        help="S (M = K = S, N = S / world; for gemm-rs K = S / world) or MxNxK, as in 4096,8k,8192x7168x8192.",
    ),
]
Model = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help=f"Add a model's attention and MLP shapes: {', '.join(PRESETS)}, or a Hugging Face id, folder or config.json.",
    ),
]
Tokens = Annotated[list[str] | None, Option(metavar="LIST", help="M for that model's shapes. Default: 4096,8192.")]
World = Annotated[
    int | None,
    Option(
        parser=whole_number,
        metavar="W",
        help="Ranks. Default: torchrun's, else the GPU count; 8 on solo, 2 on shared and cpu.",
    ),
]
Dtype = Annotated[
    str | None,
    Option(metavar="NAME", help="bf16 (default), fp16, or for ag-gemm fp8 (scaled by row) or fp8-tensor."),
]
Placement = Annotated[str | None, Option(metavar="NAME", help="auto (default), gpus, shared, solo or cpu.")]
Link = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help=f"On solo: {LINK_NAMES}, a rate such as 50GB/s, or a log of nccl-tests' all_gather_perf. "
        "Default: nvlink4.",
    ),
]
LinkLatency = Annotated[
    str | None,
    Option(
        metavar="TIME",
        help="On a rate-limited link: from a peer's store to its flag being visible, in ns, us or ms. "
        f"Default: {DEFAULT_LATENCY_US:g}us.",
    ),
]
Nodes = Annotated[
    int | None,
    Option(
        parser=whole_number,
        metavar="N",
        help="On solo, shared and cpu: treat the ranks as N nodes. Default: torchrun's nodes.",
    ),
]
InterLink = Annotated[
    str | None,
    Option(metavar="RATE", help="On solo with --nodes: each GPU's rate to other nodes. Default: 50GB/s."),
]
Timeout = Annotated[
    float | None, Option(parser=seconds, metavar="SECONDS", help="The longest wait for a peer. Default: 60.")
]


def items(lists: list[str] | None) -> list[str] | None:
    """A list flag may be repeated."""
    return [item for text in lists for item in split_list(text)] if lists else None
