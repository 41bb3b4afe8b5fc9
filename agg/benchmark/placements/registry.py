"""The placements, by name. Importing this defines kernels, so TRITON_INTERPRET must be settled first."""

from collections.abc import Callable

from agg.benchmark.placements.cpu import CpuFabric
from agg.benchmark.placements.gpus import GpusFabric
from agg.benchmark.placements.shared import SharedFabric
from agg.benchmark.placements.solo import SoloFabric
from agg.benchmark.plan.job import Job
from agg.comm.bootstrap import Bootstrap
from agg.comm.fabric import Fabric

OPENERS: dict[str, Callable[[Job, Bootstrap], Fabric]] = {
    "gpus": GpusFabric,
    "shared": SharedFabric,
    "solo": SoloFabric.on_gpu,
    "cpu": CpuFabric,
}
