"""All-gather + GEMM on the Hopper back end."""

import torch

from agg.config.backends import WARPS, sm90_pushing_warps
from agg.config.chunks import ceil_div
from agg.config.exchange_layout import PIECE_BYTES, PIECE_ROWS
from agg.config.options import LaunchOptions
from agg.kernels.launch import KernelCall, row_vectors, words
from agg.kernels.sm90.ag_gemm import InterNode, Product, all_gather_gemm_kernel
from agg.kernels.sm90.epilogue import SplitK, TileScales
from agg.kernels.sm90.pipeline import CONSUMER_ROWS, SUBTILE_COLUMNS
from agg.kernels.sm90.push_role import Push
from agg.ops import sm90
from agg.ops.operands import Scales
from agg.ops.workspace import Workspace

# A lane signals each.
_MOST_CHUNK_PIECES = 32
# The first chunks start a little sooner after each other than the link is expected to carry them.
_HASTE, _MOST_SPACING_NS = 0.85, 1000
# In timeouts. The gather beside the GEMM waits for the same rows, and knows better which rank is late.
_PATIENCE = 4


def sm90_call(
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
    (m, n), k = out.shape, shard.shape[1]
    tiling, by_scales = sm90.tiling_for(weight, options), scales and sm90.scales_of(*scales)
    steps, tiles = ceil_div(k, options.block_k), ceil_div(m, options.block_m) * ceil_div(n, options.block_n)
    parts = min(options.split_parts, steps)
    split_tiles = workspace.split_tiles(options, tiles) if parts > 1 else 0
    fabric = workspace.fabric
    inter_node = InterNode(options.num_comm_sms, fabric.local_world) if fabric.nodes > 1 else None
    product = Product(
        n=n,
        steps=steps,
        whole_tiles=tiles - split_tiles,
        items=tiles + split_tiles * (parts - 1),
        # A CTA that pushes first, or waits for an SM that another rank holds, would keep its tile waiting.
        dealt=0 if options.mechanism != WARPS or fabric.shares_device else ctas,
        group_m=options.group_m,
        own_first=int(options.group_m < ceil_div(m, options.block_m) or fabric.world == 1 or fabric.nodes > 1),
        comm_ctas=0 if inter_node else options.roles().comm_ctas,
        rejoin=int(options.rejoin),
        split=SplitK(parts, workspace.partial_sums),
        scales=by_scales,
        inter_node=inter_node,
    )
    exchange, abort_flag, link = workspace.wiring(buffer, len(shard))
    if inter_node:
        abort_flag = abort_flag._replace(timeout_ms=min(_PATIENCE * abort_flag.timeout_ms, 2**31 - 1))
    subtile = CONSUMER_ROWS.value, min(options.block_n, SUBTILE_COLUMNS.value)
    return KernelCall(
        all_gather_gemm_kernel,
        ctas,
        exchange,
        abort_flag,
        link,
        _push(shard, workspace, options, by_scales),
        product,
        sm90.trace_into(trace_events, ctas),
        sm90.tiles_of(shard, options.block_m, options.block_k),
        *sm90.tiles_and_bands(workspace.gathered(m, k, buffer), options),
        sm90.weight_tiles(weight, options),
        sm90.tiles_of(out, *subtile) if out.is_contiguous() else sm90.tiles_of(out.T, *subtile[::-1]),
        sm90.as_constants(tiling._replace(transposed_out=not out.is_contiguous())),
        **sm90.settings(options),
    )


def trace_slots(shard: torch.Tensor, out: torch.Tensor, workspace: Workspace, options: LaunchOptions) -> int:
    """For CTAs that wait for every segment of twice their share of the tiles."""
    ctas = workspace.fabric.spec.sm_count
    tiles = ceil_div(len(out), options.block_m) * ceil_div(out.shape[1], options.block_n)
    waits = 2 * (ceil_div(tiles, ctas) + 1) * ceil_div(shard[0].nbytes, PIECE_BYTES)
    return ctas * (2 * waits + 4)


def _push(shard: torch.Tensor, workspace: Workspace, options: LaunchOptions, scales: TileScales | None) -> Push:
    """A group of tiles has as many row blocks from each peer, which are pushed together."""
    fabric, pushing_ctas = workspace.fabric, options.roles().comm_ctas
    pieces = min(max(1, options.chunk_kib * 1024 // (PIECE_ROWS * PIECE_BYTES)), _MOST_CHUNK_PIECES)
    chunk_rows, group_rows = (
        pieces * PIECE_ROWS,
        ceil_div(options.group_m, max(1, fabric.world - 1)) * options.block_m,
    )
    crossing_bytes = min(chunk_rows, len(shard)) * min(PIECE_BYTES, shard[0].nbytes) * (1 - 1 / fabric.world)
    crossing_ns = crossing_bytes / fabric.link.expected_bytes_per_s * 1e9
    return Push(
        shard=words(shard),
        row_vectors=row_vectors(shard),
        chunk_rows=chunk_rows,
        segment_chunks=ceil_div(len(shard), chunk_rows),
        group_chunks=ceil_div(group_rows, chunk_rows),
        chunks=fabric.world * ceil_div(len(shard), chunk_rows) * ceil_div(shard[0].nbytes, PIECE_BYTES),
        warps=sm90_pushing_warps(pushing_ctas, fabric.spec.sm_count),
        spacing_ns=min(int(_HASTE * crossing_ns), _MOST_SPACING_NS),
        scales=scales and scales.a,
        scale_stride=scales and scales.a_stride,
    )
