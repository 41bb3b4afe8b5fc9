"""Choosing the placement and the world size from the settings and the machine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from agg.errors import BadInput
from agg.plan.names import MAX_WORLD, PLACEMENTS, choose

# An MPS server takes at most this many clients.
MAX_SHARED_WORLD = 48


@dataclass(frozen=True)
class Torchrun:
    """This process's place among torchrun's workers."""

    rank: int
    size: int
    local_size: int
    node: int = 0

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> "Torchrun | None":
        if "TORCHELASTIC_RUN_ID" not in environ:
            return None
        rank, size, local_size = (int(environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        return cls(rank, size, local_size, int(environ.get("GROUP_RANK", 0)))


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


def _check_torchrun(world: int | None, placement: str, torchrun: Torchrun) -> None:
    if torchrun.local_size != torchrun.size:
        raise BadInput(
            f"torchrun spread {torchrun.size} ranks over several nodes, and agg runs on one. Use --nnodes 1."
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
