"""The implementations that a row compares, bound to one set of buffers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from agg.ops.all_gather_gemm import all_gather, all_gather_gemm
from agg.ops.workspace import Workspace
from agg.plan.options import KernelOptions


@dataclass(frozen=True)
class Operands:
    a: torch.Tensor  # every rank's rows: what a gather must produce
    shard: torch.Tensor  # this rank's rows of `a`
    weight: torch.Tensor
    out: torch.Tensor


@dataclass(frozen=True)
class Impl:
    run: Callable[[], object]
    gathers: bool
    multiplies: bool


def load_kernels(operands: Operands, workspace: Workspace, options: KernelOptions, names: tuple[str, ...]) -> None:
    """Compile and load the kernels that wait for peers, so that no rank spins while another compiles."""
    all_gather_gemm(operands.shard, operands.weight, operands.out, workspace, options, ctas=0)
    if "copy" in names or not workspace.fabric.own_gather(workspace.buffer):
        all_gather(operands.shard, workspace, options, ctas=0)


def bind_impls(operands: Operands, workspace: Workspace, options: KernelOptions) -> dict[str, Impl]:
    shard, weight, out = operands.shard, operands.weight, operands.out
    gathered = workspace.gathered(len(operands.a))
    own_gather = workspace.fabric.own_gather(workspace.buffer)

    def copy() -> None:
        all_gather(shard, workspace, options)

    def gather() -> None:
        own_gather(shard, gathered) if own_gather else copy()

    def serial() -> None:
        gather()
        multiply(gathered, weight, out)

    return {
        "fused": Impl(
            lambda: all_gather_gemm(shard, weight, out, workspace, options), gathers=True, multiplies=True
        ),
        "gemm": Impl(lambda: multiply(operands.a, weight, out), gathers=False, multiplies=True),
        "gather": Impl(gather, gathers=True, multiplies=False),
        "serial": Impl(serial, gathers=True, multiplies=True),
        "copy": Impl(copy, gathers=True, multiplies=False),
    }


def multiply(a: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    """cuBLAS on a GPU, with torch's defaults."""
    torch.mm(a, weight.T, out=out)
