"""The unfused ways to multiply and reduce-scatter."""

from collections.abc import Callable, Sequence

import torch

from agg.benchmark.operators.pipelined import prepare_arrivals, prepare_barrier
from agg.benchmark.placements.collectives import group_reduce_scatter
from agg.kernels.launch import Launch, bind, constants_for, row_vectors
from agg.kernels.portable.reduce_role import STRIPS, Sums, load_stages, reduce_kernel
from agg.ops.parameters import abort_flag_of, link_of
from agg.ops.workspace import Workspace

_STRIP_ROWS, _STRIP_COLUMNS = 64, 256


def _prepare_sum(addresses: Sequence[int], out: torch.Tensor, workspace: Workspace, on_link: bool) -> Launch:
    fabric = workspace.fabric
    sources = torch.tensor(addresses, device=fabric.device)
    sums = Sums(sources=sources, world=fabric.world, out=out, rows=len(out), n_vectors=row_vectors(out))
    stages = load_stages(_STRIP_ROWS * _STRIP_COLUMNS, fabric.spec)
    constants = constants_for(
        fabric.spec, block_m=_STRIP_ROWS * STRIPS.value, block_n=_STRIP_COLUMNS, load_stages=stages
    )
    link = link_of(fabric) if on_link else None
    groups = sums, link, abort_flag_of(fabric), constants
    # With one CTA per SM, the assembler need not spill to make room for more.
    launch = bind(reduce_kernel, fabric.spec.sm_count, *groups, num_warps=8, maxnreg=255)
    return lambda held=sources: launch()  # type: ignore[misc]


def _emulated_sums(out: torch.Tensor, workspace: Workspace) -> list[int] | None:
    """Where the peers are emulated, the address of each one's partial sums of this rank's rows."""
    emulated = workspace.buffer.emulated
    if emulated is None:
        return None
    return [emulated.data_ptr() + peer * out.nbytes for peer in range(workspace.fabric.world)]


def prepare_reduce_scatter(out: torch.Tensor, workspace: Workspace) -> Launch:
    """Of the partial product that lies in the workspace's first buffer, in order of rows. Collective.

    NCCL's or gloo's where the placement has one. Otherwise every SM pulls and adds, with no copy before it.
    """
    fabric = workspace.fabric
    partial = workspace.partials(fabric.world * len(out), out.shape[1], 0)
    if fabric.placement in ("gpus", "cpu"):
        return lambda: group_reduce_scatter(partial, out)
    return prepare_pulled_sum(out, workspace, fabric.rank * out.nbytes)


def prepare_pulled_sum(out: torch.Tensor, workspace: Workspace, offset_bytes: int) -> Launch:
    """Of what lies this far into each rank's first buffer. Collective."""
    fabric = workspace.fabric
    addresses = [address + offset_bytes for address in workspace.buffer.addresses.tolist()]
    if emulated := _emulated_sums(out, workspace):
        emulated[fabric.rank] = addresses[fabric.rank]
        return _prepare_sum(emulated, out, workspace, True)
    barrier, add = prepare_barrier(workspace), _prepare_sum(addresses, out, workspace, False)
    return lambda: (barrier(), add(), barrier())


def prepare_pipelined_scatter(
    multiply: Callable[[int, torch.Tensor], None], out: torch.Tensor, workspace: Workspace
) -> Launch:
    """cuBLAS for each rank's rows on two streams, the own last, with the driver's copies behind. Collective.

    `multiply` takes a rank, and where to store the product of its rows. Only the sum waits for a copy, so an
    emulated link's latency is paid once, after the last.
    """
    fabric = workspace.fabric
    rank, world = fabric.rank, fabric.world
    # Slot s holds the rows of rank + s.
    slots = workspace.partials(world * len(out), out.shape[1], 0).chunk(world)
    landed = out.new_empty(world, *out.shape)
    add = _prepare_sum([part.data_ptr() for part in landed], out, workspace, False)
    sources = _emulated_sums(out, workspace) or [
        address + (rank - peer) % world * out.nbytes
        for peer, address in enumerate(workspace.buffer.addresses.tolist())
    ]
    early, last = (prepare_arrivals(out.nbytes, workspace, 2, with_latency) for with_latency in (False, True))
    barrier = (lambda: None) if fabric.emulates_peers else prepare_barrier(workspace)
    streams = torch.get_device_module(fabric.device)
    copier, other = streams.Stream(), streams.Stream()

    def run() -> None:
        main = streams.current_stream()
        barrier()  # the peers have finished reading the previous call's sums
        other.wait_stream(main)
        for step in range(1, world):
            stream, peer = other if step % 2 else main, (rank - step) % world
            arrivals = last if step == world - 1 else early
            with streams.stream(stream):
                multiply((rank + step) % world, slots[step])
            copier.wait_stream(stream)
            with streams.stream(copier):
                barrier()
                for book in arrivals[:1]:
                    book()
                fabric.copy_from(sources[peer], landed[peer])
                for arrive in arrivals[1:]:
                    arrive()
        with streams.stream(other if world % 2 else main):
            multiply(rank, landed[rank])
        main.wait_stream(other)
        main.wait_stream(copier)
        add()
        barrier()

    return run
