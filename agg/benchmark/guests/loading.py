"""Running a plug-in's own code: its file or module, and then its `prepare`."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from importlib.metadata import EntryPoint
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from agg.api.case import Case
from agg.benchmark.measure.fused_trial import FusedTrial
from agg.benchmark.measure.trial import Finding
from agg.benchmark.plan.job import Plugin
from agg.benchmark.plan.plugins import ENTRY_POINTS
from agg.errors import Unavailable


class PluginRun:
    """A plug-in in one row. It has copies of the operands, so that it cannot spoil the others'."""

    def __init__(self, plugin: Plugin, trial: FusedTrial) -> None:
        self._plugin, self._trial = plugin, trial
        self._copies: list[torch.Tensor] = []

    def prepare(self) -> Callable[[], Any]:
        trial, fabric = self._trial, self._trial.fabric
        if fabric.emulates_peers:
            raise Unavailable("a plug-in needs real ranks: the gpus, shared or cpu placement")
        if trial.workspace.is_fp8:
            raise Unavailable("a plug-in is not given FP8's scales")
        if trial.operator.has_experts:
            raise Unavailable("a plug-in is not given the experts' routing")
        if trial.epilogue:
            raise Unavailable("a plug-in is not given the epilogue's operands")
        a, weight = self._copies = [operand.clone() for operand in trial.operands]
        assert dist.group.WORLD
        call = _load(self._plugin)(
            Case(trial.operator.name, a, weight, dist.group.WORLD, fabric.rank, fabric.world)
        )
        if not callable(call):
            raise TypeError(f"its function returned a {type(call).__name__}, and not the call to time")
        # A functional collective's result is pending until it is waited for.
        return lambda: out.wait() if hasattr(out := call(), "wait") else out

    def refill(self) -> None:
        for copy, operand in zip(self._copies, self._trial.operands, strict=True):
            copy.copy_(operand)

    def judge(self, out: object, expected: torch.Tensor) -> Finding:
        name = self._plugin.name
        if not isinstance(out, torch.Tensor):
            return 0.0, f"{name} returned a {type(out).__name__}, and not a tensor,"
        if (out.shape, out.device) != (expected.shape, expected.device):
            got, wanted = (f"{list(one.shape)} on {one.device}" for one in (out, expected))
            return 0.0, f"{name} returned a tensor of {got}, and not {wanted},"
        if out.dtype != self._trial.out.dtype:
            return 0.0, f"{name} returned {out.dtype}, and not {self._trial.out.dtype},"
        if not all(map(torch.equal, self._copies, self._trial.operands)):
            return 0.0, f"{name} changed its operands"
        return self._trial.judge_product(name, out.detach(), expected)


def _load(plugin: Plugin) -> Callable[[Case], Any]:
    if plugin.path is None:
        return EntryPoint(plugin.name, plugin.target, ENTRY_POINTS).load()
    return getattr(_module(plugin.path), plugin.target)


@functools.cache
def _module(path: Path) -> ModuleType:
    """It can import the files beside it, which come last so that they shadow no package."""
    sys.path.append(str(path.parent))
    loader = SourceFileLoader(f"agg_plugin_{len(sys.path)}", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec
    sys.modules[loader.name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
