"""Checking a row's implementations on every rank."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from agg.fabric.base import Fabric
from agg.measure.reference import differs, randomise, reference_product, rel_error
from agg.ops.all_gather_gemm import all_gather_gemm
from agg.ops.impls import Impl, Operands
from agg.ops.workspace import Workspace
from agg.plan.memory import BURST_CALLS
from agg.plan.options import KernelOptions

TOLERANCES = {torch.bfloat16: 4e-3, torch.float16: 1e-3}
# cuBLAS may round split-K partial sums to 16 bits, and forbidding that could slow the baseline.
_BASELINE_SLACK = 4


@dataclass(frozen=True)
class Verdict:
    """The same on every rank."""

    rel_error: float  # the fused kernel's worst on any rank; infinite for NaN
    fault: str | None


def check_impls(impls: Mapping[str, Impl], operands: Operands, workspace: Workspace) -> Verdict:
    """Run each once on fresh operands, into poisoned buffers."""
    fabric = workspace.fabric
    gathered = workspace.gathered(len(operands.a))
    randomise(operands, fabric)
    fabric.play_peers(workspace.buffer, operands.a)
    reference = reference_product(operands.a, operands.weight)
    fused_error, faults = 0.0, []
    for name, impl in impls.items():
        # Peers pull from this rank's gathered A, so it is poisoned only while all are idle.
        fabric.settle(f"get ready to check {name}")
        gathered.fill_(math.nan)
        operands.out.fill_(math.nan)
        fabric.settle(f"get ready to check {name}")
        returned = impl.run()
        fabric.synchronize()
        got, out = returned if impl.allocates else (gathered, operands.out)
        error = _finite(rel_error(out, reference)) if impl.multiplies else 0.0
        tolerance = TOLERANCES[workspace.dtype] * (1 if name == "fused" else _BASELINE_SLACK)
        faults.append(_fault(name, error, tolerance, impl.gathers and bool(differs(got, operands.a))))
        if name == "fused":
            fused_error = error
    return _agree(fabric, fused_error, next(filter(None, faults), None))


def check_back_to_back(calls: int, operands: Operands, workspace: Workspace, options: KernelOptions) -> Verdict:
    """Run the fused kernel `calls` times, on other data each time and with no barrier between.

    Each call's A is the first with its rows rotated and its sign flipped, so one product checks all.
    """
    fabric, a = workspace.fabric, operands.a
    randomise(operands, fabric)
    reference = reference_product(a, operands.weight)
    outs = [torch.empty_like(operands.out) for _ in range(min(calls, BURST_CALLS))]
    worst, gather_wrong = 0.0, False
    for first in range(0, calls, BURST_CALLS):
        burst = range(first, min(calls, first + BURST_CALLS))
        shards = [_vary(operands.shard, call, 1) for call in burst]
        for out in outs:
            out.fill_(math.nan)
        for call, shard, out in zip(burst, shards, outs, strict=False):
            if fabric.plays_peers:
                fabric.play_peers(workspace.buffer, _vary(a, call, fabric.world))
            all_gather_gemm(shard, operands.weight, out, workspace, options)
        fabric.synchronize()
        gather_wrong |= bool(differs(workspace.gathered(len(a)), _vary(a, burst[-1], fabric.world)))
        for call, out in zip(burst, outs, strict=False):
            worst = max(worst, _finite(rel_error(out, _vary(reference, call, fabric.world))))
    return _agree(fabric, worst, _fault("fused", worst, TOLERANCES[workspace.dtype], gather_wrong))


def _vary(matrix: torch.Tensor, call: int, shards: int) -> torch.Tensor:
    rotated = matrix.view(shards, -1, matrix.shape[1]).roll(call, dims=1).view(matrix.shape)
    return rotated.neg_() if call % 2 else rotated


def _finite(error: torch.Tensor) -> float:
    """NaN becomes infinity, which unlike NaN survives `max` and fails every comparison that it should."""
    return math.inf if error.isnan() else float(error)


def _fault(name: str, error: float, tolerance: float, gather_wrong: bool) -> str | None:
    if gather_wrong:
        return f"{name} gathered a wrong A"
    if error == math.inf:
        return f"{name} left NaN or infinity in the output"
    if error > tolerance:
        return f"{name} had a rel_error of {error:.3g}, above {tolerance:g},"
    return None


def _agree(fabric: Fabric, error: float, fault: str | None) -> Verdict:
    results = fabric.control.exchange((error, fault), "finish its check")
    faults = [f"{fault} on rank {rank}" for rank, (_, fault) in enumerate(results) if fault]
    return Verdict(max(error for error, _ in results), faults[0] if faults else None)
