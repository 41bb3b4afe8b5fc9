"""A plug-in from torch.distributed's collectives: agg sweep --plugin mine=examples/plugin.py:prepare"""

from collections.abc import Callable

import torch
import torch.distributed as dist

import agg


def prepare(case: agg.Case) -> Callable[[], torch.Tensor]:
    """Runs once per row on every rank. Only the function that it returns is timed."""
    if case.op != "ag-gemm":
        raise agg.Unavailable("it only gathers")
    gathered = case.a.new_empty(case.world * len(case.a), case.a.shape[1])
    shards = list(gathered.chunk(case.world))
    out = case.a.new_empty(len(gathered), len(case.weight))

    def call() -> torch.Tensor:
        dist.all_gather(shards, case.a, group=case.group)
        return torch.mm(gathered, case.weight.T, out=out)

    return call
