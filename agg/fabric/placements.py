"""The registry of placements."""

import os
import pkgutil
from typing import TYPE_CHECKING

from agg.plan.job import Job

if TYPE_CHECKING:
    from agg.fabric.base import Fabric
    from agg.fabric.control import Control

# Named and not imported, because Triton chooses between compiling and interpreting on import.
_OPENERS = {
    "gpus": "agg.fabric.gpus:GpusFabric",
    "shared": "agg.fabric.shared:SharedFabric",
    "solo": "agg.fabric.solo:SoloFabric.on_gpu",
    "cpu": "agg.fabric.cpu:CpuFabric",
}


def open_fabric(job: Job, control: "Control") -> "Fabric":
    """Collective, and once per process. Import the kernels only after it."""
    os.environ["TRITON_INTERPRET"] = "1" if job.placement == "cpu" else "0"
    return pkgutil.resolve_name(_OPENERS[job.placement])(job, control)
