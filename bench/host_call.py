"""The host's time for one call from Python: as a sweep makes it, as a model does, and of torch.mm. Needs a GPU."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import agg
from agg.benchmark.measure.environment import describe
from agg.benchmark.placements.solo import SoloFabric
from agg.benchmark.plan.links import choose_link
from agg.comm.bootstrap import Bootstrap
from agg.comm.topology import describe_gpu
from agg.config.problem import fill_options
from agg.config.shape import Shape
from agg.ops.ag_gemm.launch import all_gather_gemm
from agg.ops.ag_gemm.rules import AG_GEMM
from agg.ops.workspace import Workspace

SHAPE, WORLD = Shape(4096, 512, 4096), 8
# A batch fits in the driver's launch queue, so the host never waits for the GPU within one.
BATCHES, BATCH_CALLS = 50, 200
PASSES = 5


def median_us(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    batches_us: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(BATCHES):
        for name, call in calls.items():
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(BATCH_CALLS):
                call()
            batches_us[name].append((time.perf_counter() - started) / BATCH_CALLS * 1e6)
    return {name: round(statistics.median(times_us), 1) for name, times_us in batches_us.items()}


def warm_calls_us(function: Callable[..., object], a: torch.Tensor, weight: torch.Tensor) -> dict[str, float]:
    """After a warm-up, passes over every number of rows. A count's median leaves out the host's own pauses."""
    times_us: dict[int, list[float]] = {rows: [] for rows in range(1, len(a))}
    with agg.Workspace(max_rows=len(a), k=a.shape[1], n=len(weight)) as workspace:
        workspace.warm_up(lambda: function(a, weight, workspace))
        for rows in PASSES * list(times_us):
            torch.cuda.synchronize()
            first, started = a[:rows], time.perf_counter()
            function(first, weight, workspace)
            times_us[rows].append((time.perf_counter() - started) * 1e6)
    first_us = [of_count[0] for of_count in times_us.values()]
    figures = {
        "very first call": first_us[0],
        "first call, median": statistics.median(first_us),
        "first call, most": max(first_us),
        "slowest count, median": max(map(statistics.median, times_us.values())),
    }
    return {name: round(us, 1) for name, us in figures.items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("agg: this benchmark times launches on a GPU, and torch finds none.")
    link, spec, device = choose_link("solo", "nvlink4"), describe_gpu(0), torch.device("cuda", 0)
    fabric = SoloFabric(Bootstrap.alone(60), WORLD, link, device, spec)
    m, n, k = SHAPE
    a, weight, out = (torch.randn(size, dtype=torch.bfloat16, device=device) for size in ((m, k), (n, k), (m, n)))
    shard, transposed = a[: m // WORLD], weight.T
    # The host's work does not depend on the number of ranks, so the public operator runs on one.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with Workspace(fabric, m, k, a.dtype) as workspace, agg.Workspace(max_rows=m, k=k) as public:
        fabric.emulate_peers(workspace.buffer, a)
        options = fill_options(workspace.problem(AG_GEMM, SHAPE), {})
        host_us = median_us(
            {
                "fused": lambda: all_gather_gemm(shard, weight, out, workspace, options),
                "all_gather_matmul": lambda: agg.all_gather_matmul(shard, weight, public),
                "gemm": lambda: torch.mm(a, transposed, out=out),
            }
        )
        fabric.synchronize()
    functions = agg.all_gather_matmul, agg.matmul_reduce_scatter, agg.matmul_all_reduce
    warm_us = {function.__name__: warm_calls_us(function, shard, weight) for function in functions}
    dist.destroy_process_group()
    setup = {"shape": str(SHAPE), "world": WORLD, "placement": "solo", "link": link.name}
    times = {"host_us_per_call": host_us, "host_us_after_warm_up": warm_us}
    print(json.dumps({"environment": describe(fabric), **setup, **times}, indent=2))


if __name__ == "__main__":
    main()
