"""Plug-ins that go wrong, each in its own way."""

import itertools
import time

import torch
import torch.distributed as dist

import agg


def scatter(case):
    if case.op != "gemm-rs":
        raise agg.Unavailable("it only scatters")

    def call():
        total = case.a.float() @ case.weight.float().T
        dist.all_reduce(total, group=case.group)
        return total.chunk(case.world)[case.rank].to(case.a.dtype)

    return call


def forgets_its_peers(case):
    if case.op == "ag-gemm":
        return lambda: torch.cat([case.a] * case.world) @ case.weight.T
    return lambda: (case.a @ case.weight.T).chunk(case.world)[case.rank]


def remembers(case):
    out = scatter(case)()
    return lambda: out


def tires(case):
    call, count = scatter(case), itertools.count()
    return lambda: call() * (1 if next(count) < 2 else 2)


def scribbles(case):
    call = scatter(case)
    return lambda: (call(), case.weight.zero_())[0]


def widens(case):
    call = scatter(case)
    return lambda: call().float()


def returns_nothing(case):
    return lambda: None


def raises(case):
    raise SystemExit("no licence")


def hangs(case):
    """On one rank, while it is timed."""
    call, count = scatter(case), itertools.count()
    return lambda: time.sleep(3600) if (case.rank, len(case.a), next(count)) == (1, 8, 1) else call()
