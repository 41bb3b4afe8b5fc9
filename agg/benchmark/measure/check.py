"""Checking a row's implementations on every rank."""

import random
import time
from dataclasses import dataclass

import torch

from agg.benchmark.measure.trial import Finding, Trial
from agg.benchmark.plan.memory import BURST_CALLS
from agg.comm.fabric import Fabric

_HELD_BACK_SHARE = 0.25
# On a GPU, and in the interpreter.
_MOST_HELD_CYCLES, _MOST_HELD_S = 1_000_000, 0.3


@dataclass(frozen=True)
class Verdict:
    """The same on every rank."""

    rel_error: float  # the worst of agg's own kernel on any rank; infinite for NaN
    fault: str | None


def check_impls(trial: Trial, own: str) -> Verdict:
    """Run each once on fresh operands, into poisoned buffers. agg's `own` runs last, so `launched` is its count."""
    fabric = trial.fabric
    expected = trial.draw()
    findings = []
    for name in sorted(trial.impls, key=lambda name: name == own):
        # Peers push into this rank's buffers, so they are poisoned only while all are idle.
        fabric.settle(f"get ready to check {name}")
        trial.poison(name)
        fabric.settle(f"get ready to check {name}")
        returned = trial.impls[name]()
        fabric.synchronize()
        error, fault = trial.judge(name, returned, expected)
        findings.append((error if name == own else 0.0, fault))
    return _agree(fabric, findings)


def check_back_to_back(trial: Trial, calls: int, skewed: bool = False) -> Verdict:
    """Run agg's own kernel `calls` times, on other data each time and in bursts with no barrier inside.

    Each call's A is the first with its rows rotated and its sign flipped, so one right result checks all.
    """
    fabric = trial.fabric
    expected = trial.draw()
    outs = [torch.empty_like(trial.out) for _ in range(min(calls, BURST_CALLS))]
    findings = []
    for first in range(0, calls, BURST_CALLS):
        burst = range(first, min(calls, first + BURST_CALLS))
        launches = [trial.varied_call(call, out) for call, out in zip(burst, outs, strict=False)]
        for out in outs:
            out.fill_(torch.nan)
        # So that no kernel waits for a rank that has run out of memory.
        fabric.bootstrap.barrier("get ready for its calls")
        for launch in launches:
            if skewed:
                _hold_back(fabric)
            launch()
        fabric.synchronize()
        for call, out in zip(burst, outs, strict=False):
            findings.append(trial.judge_call(call, out, expected))
    return _agree(fabric, findings)


def _hold_back(fabric: Fabric) -> None:
    """Now and then, by several calls' time, so that the ranks lead and lag in every order."""
    if random.random() < _HELD_BACK_SHARE:
        if fabric.device.type == "cuda":
            torch.cuda._sleep(random.randrange(_MOST_HELD_CYCLES))
        else:
            time.sleep(random.uniform(0, _MOST_HELD_S))


def _agree(fabric: Fabric, findings: list[Finding]) -> Verdict:
    own = max(error for error, _ in findings), next((fault for _, fault in findings if fault), None)
    by_rank = fabric.bootstrap.exchange(own, "finish its check")
    faults = [f"{fault} on rank {rank}" for rank, (_, fault) in enumerate(by_rank) if fault]
    return Verdict(max(error for error, _ in by_rank), faults[0] if faults else None)
