"""The forward pass of a Llama-style MLP block, on agg's operators and on PyTorch's async-TP ones."""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from agg.benchmark.plan.job import Job
from agg.benchmark.plan.request import make_job
from agg.benchmark.plan.settings import Settings
from agg.benchmark.sweep.order import Driver, job_facts
from agg.benchmark.sweep.start import launch
from agg.cli.main import run_command
from agg.comm.topology import count_gpus
from agg.config.options import KernelOptions
from agg.errors import AggError

TOLERANCE = 1e-2


class Printed:
    path = None

    def conclude(self, results: dict[str, Any]) -> bool:
        print(json.dumps(results, indent=2))
        return True


@dataclass(frozen=True)
class Order:
    output: ClassVar[Printed] = Printed()

    job: Job

    def collective_part(self) -> dict[str, Any]:
        return job_facts(self.job)


def time_block(order: Order, fabric: Any) -> dict[str, Any]:
    """The row's shape is that of the gate and up projection."""
    import torch
    import torch.distributed as dist

    from agg.api.runtime.open_workspace import OpenWorkspace
    from agg.benchmark.measure.environment import describe
    from agg.benchmark.measure.monitor import Monitor
    from agg.benchmark.measure.stopwatch import make_stopwatch
    from agg.benchmark.measure.timing import measure
    from agg.benchmark.operators.async_tp import prepare_async_tp
    from agg.errors import Unavailable
    from agg.ops.workspace import Workspace

    m, n, k = shape = order.job.rows[0].shape
    torch.manual_seed(fabric.rank)
    sizes = ((m // fabric.world, k), (n, k), (k, n // 2))
    x, gate_and_up, down = (torch.randn(size, dtype=torch.bfloat16, device=fabric.device) for size in sizes)
    gate_and_up, down, options = gate_and_up * k**-0.5, down * n**-0.5, KernelOptions()

    def gated(both: torch.Tensor) -> torch.Tensor:
        gate, up = both.chunk(2, dim=1)
        return torch.nn.functional.silu(gate) * up

    def fused() -> torch.Tensor:
        return opened.matmul_scatter(gated(opened.gather_matmul(x, gate_and_up, options)), down, options)

    def async_tp() -> torch.Tensor:
        hidden, group = gated(gather_matmul()), dist.group.WORLD.group_name
        return torch.ops.symm_mem.fused_matmul_reduce_scatter(hidden, down.T, "sum", 0, group)

    with Workspace(fabric, m, k, x.dtype, k) as workspace:
        opened = OpenWorkspace(fabric, workspace)
        calls, skipped, ours = {"fused": fused}, {}, fused().float()
        fabric.settle("run its first block")
        try:
            gather_matmul = prepare_async_tp(x, gate_and_up, fabric)
            calls["async-tp"] = async_tp
            if not (difference := float((async_tp() - ours).norm() / ours.norm())) <= TOLERANCE:
                raise AggError(f"The two blocks differ by {difference:.3g} on rank {fabric.rank}.")
        except Unavailable as reason:
            skipped["async-tp"] = str(reason)
        stopwatch = make_stopwatch(fabric)
        measured = measure(calls, stopwatch, fabric.bootstrap, order.job.method, fabric.device.type, Monitor(None))
        stopwatch.close()
    setup = {"shape": str(shape), "world": fabric.world, "placement": fabric.placement, "link": fabric.link.name}
    timings = {
        name: timing.model_dump(include={"median_ms", "interval_ms"}) for name, timing in measured.timings.items()
    }
    return {"environment": describe(fabric), **setup, "timings": timings, "skipped": skipped}


def load_driver() -> Driver:
    return time_block


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    flag = parser.add_argument
    flag("--placement", default="shared", choices=["shared", "gpus", "cpu"], help="(%(default)s)")
    flag("--world", type=int, default=2, help="ranks (%(default)s)")
    flag("--tokens", type=int, default=8192, help="over all ranks (%(default)s)")
    flag("--hidden", type=int, default=4096, help="the block's input and output features (%(default)s)")
    flag("--intermediate", type=int, default=14336, help="its inner features, over all ranks (%(default)s)")
    flags = parser.parse_args()
    shape = f"{flags.tokens}x{2 * flags.intermediate // max(1, flags.world)}x{flags.hidden}"
    job, _ = make_job(Settings(placement=flags.placement, world=flags.world, shapes=[shape]), {}, count_gpus)
    # The workers unpickle the order from this file as a module, and not as their own `__main__`.
    module = __import__(Path(__file__).stem)
    sys.exit(launch(module.Order(job), module.load_driver))


if __name__ == "__main__":
    run_command(main)
