"""The implementations that a row compares, bound to one set of buffers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from agg.fabric.control import COMPILE_GRACE_S
from agg.kernels.instructions import INTERPRETED
from agg.kernels.launch import Launch
from agg.ops.all_gather_gemm import prepare_all_gather_gemm
from agg.ops.async_tp import Unavailable, prepare_async_tp
from agg.ops.gather import prepare_all_gather
from agg.ops.pipelined import prepare_pipelined
from agg.ops.workspace import Workspace
from agg.plan.options import KernelOptions

# With every SM copying, chunks of this size keep the copy's pipeline full and still share out evenly.
_COPY_CHUNK_KIB = 256


@dataclass(frozen=True)
class Operands:
    a: torch.Tensor  # every rank's rows: what a gather must produce
    shard: torch.Tensor  # this rank's rows of `a`
    weight: torch.Tensor
    out: torch.Tensor


@dataclass(frozen=True)
class Impl:
    run: Callable[[], Any]
    gathers: bool = True
    multiplies: bool = True
    allocates: bool = False  # `run` returns a gathered A and an output of its own


def bind_impls(
    names: tuple[str, ...], operands: Operands, workspace: Workspace, options: KernelOptions
) -> tuple[dict[str, Impl], dict[str, str]]:
    """Those of `names` that can run here, and why each of the others cannot. Collective.

    Returns once every rank has compiled and loaded its kernels, so that none spins while another compiles.
    """
    shard, weight, out, fabric = operands.shard, operands.weight, operands.out, workspace.fabric
    gathered = workspace.gathered(len(operands.a))

    def copy() -> Launch:
        return prepare_all_gather(shard, workspace, fabric.spec.sm_count, _COPY_CHUNK_KIB)

    def gather() -> Launch:
        own_gather = fabric.own_gather(workspace.buffer)
        return (lambda: own_gather(shard, gathered)) if own_gather else copy()

    def serial() -> Launch:
        first = gather()
        return lambda: (first(), multiply(gathered, weight, out))

    def pipelined() -> Launch:
        return prepare_pipelined(shard, out, lambda rows, into: multiply(rows, weight, into), workspace)

    makers: dict[str, Callable[[], Impl]] = {
        "fused": lambda: Impl(prepare_all_gather_gemm(shard, weight, out, workspace, options)),
        "gemm": lambda: Impl(lambda: multiply(operands.a, weight, out), gathers=False),
        "gather": lambda: Impl(gather(), multiplies=False),
        "serial": lambda: Impl(serial()),
        "pipelined": lambda: Impl(pipelined()),
        "copy": lambda: Impl(copy(), multiplies=False),
    }
    impls = {name: makers[name]() for name in names if name in makers}
    fabric.control.barrier("compile its kernels", 0 if INTERPRETED else COMPILE_GRACE_S)
    skipped = {}
    if "async-tp" in names:
        try:
            impls["async-tp"] = Impl(prepare_async_tp(shard, weight, fabric), allocates=True)
        except Unavailable as reason:
            skipped["async-tp"] = str(reason)
    return impls, skipped


def multiply(a: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    """cuBLAS on a GPU, with torch's defaults."""
    torch.mm(a, weight.T, out=out)
