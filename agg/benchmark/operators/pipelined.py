"""The usual overlap without a fused kernel: one stream copies shard by shard, and cuBLAS follows."""

from collections.abc import Callable

import torch

from agg.benchmark.operators.baselines import Gathering
from agg.benchmark.placements.baseline_kernels import barrier_kernel, shard_arrival_kernel
from agg.errors import Unavailable
from agg.kernels.launch import Launch, bind
from agg.ops.parameters import abort_flag_of, signal_pad_of, whole_link_of
from agg.ops.workspace import Workspace


def prepare_pipelined(
    shard: torch.Tensor, multiply: Callable[[torch.Tensor, int], None] | None, workspace: Workspace
) -> Gathering:
    """Collective. `multiply` takes a rank's shard and that rank. Without it, this is the gather alone.

    The GEMMs alternate between two streams, so that each fills the last wave of the one before. The copies are
    the driver's. On an emulated link they run at full speed and each GEMM waits for the time at which its shard
    would have arrived, so that the model takes no SM from cuBLAS while it has work.
    """
    fabric = workspace.fabric
    gathered = workspace.gathered(fabric.world * len(shard), buffer=0)
    shards = gathered.chunk(fabric.world)
    peers = [(fabric.rank + step) % fabric.world for step in range(1, fabric.world)]
    if fabric.nodes > 1 and not fabric.emulates_peers:
        raise Unavailable("its copies need peer pointers, which stop at the node")
    buffer = workspace.buffer
    addresses = (
        buffer.addresses.tolist() if buffer.emulated is None else [buffer.emulated.data_ptr()] * fabric.world
    )
    arrivals = prepare_arrivals(shard.nbytes, workspace, fabric.world)
    barrier = None if fabric.emulates_peers else prepare_barrier(workspace)
    streams = torch.get_device_module(fabric.device)
    copier, other = streams.Stream(), streams.Stream()
    copied = {peer: streams.Event() for peer in peers}

    def run() -> torch.Tensor:
        main = streams.current_stream()
        if barrier:
            barrier()  # the peers have finished reading the previous shard
            shards[fabric.rank].copy_(shard)
            barrier()
        if arrivals:
            arrivals[0]()
        copier.wait_stream(main)
        other.wait_stream(main)
        with streams.stream(copier):
            for peer in peers:
                fabric.copy_from(addresses[peer] + peer * shard.nbytes, shards[peer])
                copied[peer].record(copier)
            if not barrier:
                shards[fabric.rank].copy_(shard)
        if not multiply:
            if arrivals:
                arrivals[-1]()
            main.wait_stream(copier)
            return gathered
        multiply(shard, fabric.rank)
        for step, peer in enumerate(peers, start=1):
            stream = other if step % 2 else main
            with streams.stream(stream):
                copied[peer].wait(stream)
                if arrivals:
                    arrivals[step]()
                multiply(shards[peer], peer)
        main.wait_stream(copier)
        main.wait_stream(other)
        return gathered

    return run


def prepare_barrier(workspace: Workspace) -> Launch:
    signal_pad, abort_flag = signal_pad_of(workspace.signal_pad), abort_flag_of(workspace.fabric)
    return bind(barrier_kernel, 1, workspace.state, signal_pad, abort_flag, num_warps=2)


def prepare_arrivals(shard_bytes: int, workspace: Workspace, steps: int, with_latency: bool = True) -> list[Launch]:
    """On a rate-limited link, a launch that books `steps` - 1 shards, and then one that waits for each."""
    link, abort_flag = whole_link_of(workspace.fabric), abort_flag_of(workspace.fabric)
    if link is None:
        return []
    shard_ns, link = shard_bytes * link.ns_per_byte, link if with_latency else link._replace(latency_ns=0)
    return [
        bind(shard_arrival_kernel, 1, abort_flag, link, shard_ns, step, steps, num_warps=1) for step in range(steps)
    ]
