"""The groups of parameters that several kernels take."""

import torch

from agg.comm.fabric import Fabric
from agg.comm.symmetric import Symmetric
from agg.config.chunks import Chunks, ceil_div
from agg.config.signal_layout import NetworkTable
from agg.kernels.launch import row_vectors, words
from agg.kernels.portable.fp8 import Scales
from agg.kernels.portable.gather_role import Route
from agg.kernels.protocol.call import Setup
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.signals import AbortFlag, SignalPad
from agg.kernels.protocol.trace_events import Trace
from agg.ops.workspace import Workspace


def abort_flag_of(fabric: Fabric) -> AbortFlag:
    flag = fabric.abort_flag
    return AbortFlag(raised=flag.raised, report=flag.report, timeout_ms=flag.timeout_ms)


def signal_pad_of(pad: Symmetric) -> SignalPad:
    return SignalPad(flags=words(pad.local), peer_flags=pad.addresses, world=len(pad.addresses))


def link_of(fabric: Fabric) -> EmulatedLink | None:
    """The link inside a node, if it is rate-limited."""
    return _emulated(fabric.link_free_at_ns, fabric.link_ns_per_byte)


def whole_link_of(fabric: Fabric) -> EmulatedLink | None:
    """A baseline's one link for both levels, if either is rate-limited."""
    return _emulated(fabric.link_free_at_ns, fabric.whole_link_ns_per_byte)


def _emulated(free_at_ns: torch.Tensor, ns_per_byte: float) -> EmulatedLink | None:
    return EmulatedLink(free_at_ns=free_at_ns, ns_per_byte=ns_per_byte) if ns_per_byte else None


def setup_of(workspace: Workspace, rows_per_rank: int, chunks: Chunks | None = None) -> Setup:
    """Only a call that gathers has `chunks`, and only it can be inter-node."""
    table = workspace.network.table if workspace.network and chunks else None
    rate = workspace.fabric.link.inter_bytes_per_s
    return Setup(
        state=workspace.state,
        signal_pad=signal_pad_of(workspace.signal_pad),
        abort_flag=abort_flag_of(workspace.fabric),
        network=table,
        network_link=_emulated(table[NetworkTable.FREE_AT_NS :], 1e9 / rate)
        if table is not None and rate
        else None,
        rank=workspace.fabric.rank,
        world=workspace.fabric.world,
        rows_per_rank=rows_per_rank,
        segments=chunks.segments if chunks else 0,
        chunks_per_shard=ceil_div(rows_per_rank, chunks.rows) * chunks.segments if chunks else 0,
    )


def route_of(
    shard: torch.Tensor,
    workspace: Workspace,
    chunks: Chunks,
    pieces: int,
    group_chunks: int = 1,
    scales: Scales | None = None,
) -> Route:
    return Route(
        shard=words(shard),
        gathered=words(workspace.buffer.local),
        sources=workspace.buffer.addresses,
        row_vectors=row_vectors(shard),
        piece_rows=ceil_div(len(shard), pieces),
        segment_vectors=chunks.segment_bytes // 16,
        chunk_rows=chunks.rows,
        group_chunks=group_chunks,
        scales=scales,
    )


def trace_of(events: torch.Tensor | None, ctas: int) -> Trace:
    return Trace(events=events, end_slot=0 if events is None else len(events) - ctas)
