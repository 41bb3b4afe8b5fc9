"""Choosing the placement and the world size from the settings and the machine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from agg.benchmark.plan.job import Job
from agg.comm.topology import count_gpus, describe_gpu, interpreter_device
from agg.config.device import NOMINAL_H100, DeviceSpec
from agg.config.names import MAX_WORLD, choose
from agg.errors import BadInput

PLACEMENTS = ("gpus", "shared", "solo", "cpu")
# An MPS server takes at most this many clients.
MAX_SHARED_WORLD = 48
_RECIPE = (
    "srun --ntasks-per-node 1 torchrun --nnodes NODES --nproc-per-node GPUS --rdzv-backend c10d "
    "--rdzv-endpoint FIRST_NODE:29500 -m agg sweep ..."
)


@dataclass(frozen=True)
class Torchrun:
    """This process's place among torchrun's workers."""

    rank: int
    size: int
    local_size: int
    node: int = 0
    nodes: int = 1

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> "Torchrun | None":
        if "TORCHELASTIC_RUN_ID" not in environ:
            return None
        rank, size, local_size = (int(environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        nodes = int(environ.get("GROUP_WORLD_SIZE", size // local_size))
        return cls(rank, size, local_size, int(environ.get("GROUP_RANK", rank // local_size)), nodes)


def refuse_other_launchers(environ: Mapping[str, str]) -> None:
    """Without torchrun, each of their tasks would take itself for rank 0 of a run of its own."""
    # A batch script has the job's task count too, but is no step and its only task is 0.
    in_step = "SLURM_STEP_ID" in environ or environ.get("SLURM_PROCID", "0") != "0"
    counts = {
        "srun": environ.get("SLURM_STEP_NUM_TASKS", environ.get("SLURM_NTASKS", "") if in_step else ""),
        "mpirun": environ.get("OMPI_COMM_WORLD_SIZE", environ.get("PMI_SIZE", "")),
    }
    for launcher, tasks in counts.items():
        if tasks.isdecimal() and int(tasks) > 1:
            raise BadInput(
                f"{launcher} started {tasks} tasks without torchrun, and each would run a sweep of its own. "
                f"Start one torchrun per node, as scripts/slurm.sh does: {_RECIPE}"
            )


def choose_placement(text: str | None, count_gpus: Callable[[], int], torchrun: Torchrun | None) -> str:
    """Counts GPUs only for `auto`: a `shared` worker must not touch CUDA before it has joined MPS."""
    placement = choose("placement", "auto" if text is None else text, ("auto", *PLACEMENTS))
    if placement != "auto":
        return placement
    gpus = count_gpus()
    if gpus == 0:
        return "cpu"
    return "gpus" if gpus > 1 or (torchrun and torchrun.size > 1) else "solo"


def choose_world(
    world: int | None, placement: str, count_gpus: Callable[[], int], torchrun: Torchrun | None
) -> int:
    if torchrun:
        _check_torchrun(world, placement, torchrun)
    if world is None:
        if placement == "solo":
            world = 8
        elif torchrun:
            world = torchrun.size
        else:
            world = (count_gpus() or 8) if placement == "gpus" else 2
    most = MAX_SHARED_WORLD if placement == "shared" else MAX_WORLD
    if not 1 <= world <= most:
        raise BadInput(f"World size {world} is out of range for the {placement} placement. Use 1 to {most}.")
    return world


def choose_nodes(nodes: int | None, world: int, placement: str, torchrun: Torchrun | None) -> int:
    """torchrun's, unless the ranks are on one machine and only emulate several."""
    real = torchrun.nodes if torchrun else 1
    if nodes is None:
        return real
    if nodes != real and (placement == "gpus" or real > 1):
        raise BadInput(
            f"--nodes {nodes} differs from the {real} that this run is on. Leave it out: nodes come from "
            "torchrun's --nnodes. On one machine, solo, shared and cpu take it."
        )
    if nodes < 1 or world % nodes:
        divisors = ", ".join(str(count) for count in range(1, world + 1) if world % count == 0)
        raise BadInput(
            f"--nodes {nodes} does not divide the {world} ranks. Use one of {divisors}, or another --world."
        )
    return nodes


def _check_torchrun(world: int | None, placement: str, torchrun: Torchrun) -> None:
    if torchrun.size != torchrun.local_size * torchrun.nodes:
        raise BadInput(
            f"torchrun has {torchrun.size} ranks on {torchrun.nodes} nodes, {torchrun.local_size} of them on this "
            "one. Give every node the same --nproc-per-node."
        )
    if placement == "solo" and torchrun.size > 1:
        raise BadInput(
            f"The solo placement is one process, but torchrun started {torchrun.size}. "
            "Use --nproc-per-node 1 with --world, or --placement shared."
        )
    if placement != "solo" and world not in (None, torchrun.size):
        raise BadInput(
            f"World size {world} differs from the {torchrun.size} ranks that torchrun started. "
            f"Use --world {torchrun.size}, or --nproc-per-node {world}."
        )


def check_gpu_count(job: Job, gpus: int) -> None:
    if gpus == 0:
        raise BadInput(
            f"The {job.placement} placement needs an NVIDIA GPU, and none is visible. "
            "Use --placement cpu, or check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    if job.placement == "gpus" and (ranks := job.world // job.link.nodes) > gpus:
        raise BadInput(
            f"The gpus placement needs a GPU for each of {ranks} ranks, and finds {gpus}. "
            f"Use a world size of at most {gpus}, or --placement shared or solo."
        )


def expected_device(job: Job, dry_run: bool) -> DeviceSpec:
    """The device that each rank will see. A dry run makes do with a nominal one."""
    if job.placement == "cpu":
        return interpreter_device(job.world)
    if not dry_run:
        check_gpu_count(job, count_gpus())
    gpu = describe_gpu(0) or NOMINAL_H100
    return gpu.share(job.world) if job.placement == "shared" else gpu
