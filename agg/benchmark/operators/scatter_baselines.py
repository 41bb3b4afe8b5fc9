"""The unfused ways to multiply and reduce-scatter."""

from collections.abc import Sequence

import torch

from agg.benchmark.operators.baselines import multiply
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
    sums = Sums(
        sources=sources, slot_rows=0, rank=0, world=fabric.world, out=out, rows=len(out), n_vectors=row_vectors(out)
    )
    stages = load_stages(_STRIP_ROWS * _STRIP_COLUMNS, fabric.spec)
    constants = constants_for(
        fabric.spec, block_m=_STRIP_ROWS * STRIPS.value, block_n=_STRIP_COLUMNS, load_stages=stages
    )
    link = link_of(fabric) if on_link else None
    launch = bind(reduce_kernel, fabric.spec.sm_count, sums, link, abort_flag_of(fabric), constants, num_warps=8)
    return lambda held=sources: launch()  # type: ignore[misc]


def _slot_address(peer: int, out: torch.Tensor, workspace: Workspace) -> int:
    """Where `peer` keeps this rank's rows, as the fused kernel lays them out."""
    fabric = workspace.fabric
    return int(workspace.buffer.addresses[peer]) + (fabric.rank - peer) % fabric.world * out.nbytes


def prepare_reduce_scatter(out: torch.Tensor, workspace: Workspace) -> Launch:
    """Of the partial product that lies in the workspace, in order of rows. Collective.

    NCCL's or gloo's where the placement has one. Otherwise every SM pulls and adds, with no copy before it.
    """
    fabric = workspace.fabric
    partial = workspace.gathered(fabric.world * len(out), out.shape[1])
    if fabric.placement in ("gpus", "cpu"):
        return lambda: group_reduce_scatter(partial, out)
    if fabric.emulates_peers:
        return _prepare_sum(
            [_slot_address(peer, out, workspace) for peer in range(fabric.world)], out, workspace, True
        )
    addresses = [address + fabric.rank * out.nbytes for address in workspace.buffer.addresses.tolist()]
    barrier, add = prepare_barrier(workspace), _prepare_sum(addresses, out, workspace, False)
    return lambda: (barrier(), add(), barrier())


def prepare_pipelined_scatter(
    a: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, workspace: Workspace
) -> Launch:
    """cuBLAS for each rank's rows on two streams, the own last, with the driver's copies behind. Collective."""
    fabric = workspace.fabric
    rank, world = fabric.rank, fabric.world
    rows, slots = a.chunk(world), workspace.gathered(len(a), len(weight)).chunk(world)
    landed = out.new_empty(world, *out.shape)
    add = _prepare_sum([part.data_ptr() for part in landed], out, workspace, False)
    sources = [_slot_address(peer, out, workspace) for peer in range(world)]
    arrivals = prepare_arrivals(out.nbytes, workspace, 2)
    barrier = (lambda: None) if fabric.emulates_peers else prepare_barrier(workspace)
    streams = torch.get_device_module(fabric.device)
    copier, other = streams.Stream(), streams.Stream()

    def run() -> None:
        main = streams.current_stream()
        barrier()  # the peers have finished reading the previous call's sums
        other.wait_stream(main)
        for step in range(1, world):
            stream, peer = other if step % 2 else main, (rank - step) % world
            with streams.stream(stream):
                multiply(rows[(rank + step) % world], weight, slots[step])
            copier.wait_stream(stream)
            with streams.stream(copier):
                barrier()
                for book in arrivals[:1]:
                    book()
                fabric.copy_from(sources[peer], landed[peer])
                for arrive in arrivals[1:]:
                    arrive()
        with streams.stream(other if world % 2 else main):
            multiply(rows[rank], weight, landed[rank])
        main.wait_stream(other)
        main.wait_stream(copier)
        add()
        barrier()

    return run
