"""All-gather + GEMM on the portable back end."""

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from agg.config.chunks import MAX_PUTS, ceil_div, cut_chunks
from agg.config.options import LaunchOptions
from agg.kernels.launch import KernelCall, assembler, row_vectors
from agg.kernels.portable.ag_gemm import all_gather_gemm_kernel
from agg.kernels.portable.compute_role import Tiling
from agg.kernels.portable.push_role import Push
from agg.kernels.portable.split_k import STRIPS, SplitK
from agg.kernels.protocol.call import CtaRoles
from agg.kernels.protocol.trace_events import PER_CHUNK, PER_PUT, PER_TILE
from agg.ops.operands import Scales
from agg.ops.parameters import trace_of
from agg.ops.portable import gemm_constants, network_of, push_of, weight_tiles
from agg.ops.workspace import Workspace


def portable_call(
    shard: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: LaunchOptions,
    buffer: int,
    ctas: int,
    trace_events: torch.Tensor | None,
    scales: Scales | None,
) -> KernelCall:
    fabric, a_tile = workspace.fabric, [options.block_m, options.block_k]
    constants = gemm_constants(
        weight, workspace, options, nvshmem=bool(fabric.library), transposed_out=not out.is_contiguous()
    )
    subtile = [options.block_m, options.block_n // 2]
    return KernelCall(
        all_gather_gemm_kernel,
        ctas,
        *workspace.wiring(buffer, len(shard)),
        *network_of(workspace),
        _roles(workspace, options),
        _push(shard, workspace, options, scales),
        _tiling(out, workspace, options),
        trace_of(trace_events, ctas),
        TensorDescriptor.from_tensor(shard, a_tile),
        TensorDescriptor.from_tensor(workspace.gathered(len(out), shard.shape[1], buffer), a_tile),
        weight_tiles(weight, constants),
        TensorDescriptor.from_tensor(*((out, subtile) if out.is_contiguous() else (out.T, subtile[::-1]))),
        constants,
        library=fabric.library,
        num_warps=options.num_warps,
        num_stages=options.num_stages,
        **assembler(options.opt_level),
    )


def trace_slots(shard: torch.Tensor, out: torch.Tensor, workspace: Workspace, options: LaunchOptions) -> int:
    """The trace events that one call can leave."""
    fabric, push = workspace.fabric, _push(shard, workspace, options, None)
    chunks = (fabric.world - 1) * push.cut.count + push.own_cut.count
    items = _tiles(out, options) + options.split_tiles * (options.split_parts + STRIPS.value)
    puts = (fabric.nodes - 1) * MAX_PUTS
    return 2 * fabric.spec.sm_count + puts * PER_PUT.value + chunks * PER_CHUNK.value + items * PER_TILE.value


def _roles(workspace: Workspace, options: LaunchOptions) -> CtaRoles:
    roles = options.roles(workspace.fabric.nodes)
    return CtaRoles(
        comm_ctas=roles.comm_ctas,
        inter_ctas=roles.inter_ctas,
        copy_ctas=min(roles.comm_ctas + options.stage_helpers, workspace.fabric.spec.sm_count),
        rejoin=int(options.rejoin),
    )


def _push(shard: torch.Tensor, workspace: Workspace, options: LaunchOptions, scales: Scales | None) -> Push:
    """Only a tile that spans two shards waits for the own copy. Otherwise, or with helpers, the link goes first."""
    roles = _roles(workspace, options)
    own_first = len(shard) % options.block_m != 0 and roles.copy_ctas < 2 * roles.comm_ctas
    return push_for_tiles(shard, options, max(1, roles.copy_ctas), own_first, scales)


def push_for_tiles(
    shard: torch.Tensor, options: LaunchOptions, copy_ctas: int, own_first: bool, scales: Scales | None
) -> Push:
    """The rows of a group of tiles go together, segment by segment."""
    chunks = cut_chunks(min(len(shard), options.block_m), shard[0].nbytes, options.chunk_kib * 1024)
    group_chunks = max(1, options.group_m * options.block_m // chunks.rows)
    return push_of(shard, chunks, copy_ctas, group_chunks, own_first, scales)


def _tiles(out: torch.Tensor, options: LaunchOptions) -> int:
    return ceil_div(out.shape[0], options.block_m) * ceil_div(out.shape[1], options.block_n)


def _tiling(out: torch.Tensor, workspace: Workspace, options: LaunchOptions) -> Tiling:
    split_k = SplitK(
        tiles=workspace.split_tiles(options, _tiles(out, options)),
        parts=options.split_parts,
        taper=int(options.taper_parts),
        accumulators=workspace.partial_sums,
    )
    return Tiling(
        out=out,
        n_vectors=row_vectors(out),
        group_m=options.group_m,
        lockstep=int(options.lockstep),
        split_k=split_k,
    )
