"""What the operators' launches share on the portable back end."""

from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from agg.config.chunks import STEP_ROWS, Chunks, ceil_div, cut_chunks
from agg.config.exchange_layout import NetworkTable
from agg.config.options import LaunchOptions, Roles
from agg.kernels.launch import Constants, KernelCall, Unaligned, constants_for, row_vectors, words
from agg.kernels.portable import fp8
from agg.kernels.portable.gather import all_gather_kernel
from agg.kernels.portable.push_role import Cut, Push
from agg.kernels.protocol.call import CtaRoles, Network
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.instructions import HALF_SHARE
from agg.ops.operands import Scales
from agg.ops.parameters import emulated_link
from agg.ops.workspace import Workspace

# For a kernel that only copies. The assembler would spill to fit two CTAs, for which there is no shared memory.
COPY_SETTINGS: dict[str, Any] = {"num_warps": 8, "maxnreg": 255}
# A smaller chunk of the own copy would take a CTA longer to claim and signal than to move.
_LEAST_OWN_CHUNK_BYTES = 32 * 1024


def network_of(workspace: Workspace) -> tuple[Network | None, EmulatedLink | None]:
    if not workspace.network:
        return None, None
    fabric, table = workspace.fabric, workspace.network.table
    rate = fabric.link.inter_bytes_per_s
    link = emulated_link(table[NetworkTable.FREE_AT_NS :], 1e9 / rate if rate else 0.0, fabric.link_latency_ns)
    return Network(table, fabric.local_world, workspace.buffer.local.nbytes // 16), link


def gather_call(workspace: Workspace, buffer: int, roles: Roles, push: Push) -> KernelCall:
    """The all-gather with no GEMM."""
    fabric, ctas = workspace.fabric, roles.comm_ctas
    return KernelCall(
        all_gather_kernel,
        ctas,
        *workspace.wiring(buffer, len(push.shard)),
        *network_of(workspace),
        CtaRoles(comm_ctas=ctas, inter_ctas=roles.inter_ctas, copy_ctas=ctas),
        push,
        constants_for(fabric.spec, nvshmem=bool(fabric.library)),
        library=fabric.library,
        **COPY_SETTINGS,
    )


def push_of(
    shard: torch.Tensor,
    chunks: Chunks,
    copy_ctas: int,
    group_chunks: int = 1,
    own_first: bool = False,
    scales: Scales | None = None,
) -> Push:
    """The own copy is cut finer where that gives each of the `copy_ctas` a part."""
    share_bytes = max(ceil_div(shard.nbytes, copy_ctas), _LEAST_OWN_CHUNK_BYTES)
    finer = cut_chunks(min(len(shard), STEP_ROWS), shard[0].nbytes, share_bytes)
    cut, finer_cut = _cut(shard, chunks), _cut(shard, finer)
    return Push(
        shard=words(shard),
        row_vectors=row_vectors(shard),
        cut=cut,
        own_cut=cut if cut.count >= min(copy_ctas, finer_cut.count) else finer_cut,
        group_chunks=group_chunks,
        own_first=int(own_first),
        scales=scales_of(scales),
    )


def _cut(shard: torch.Tensor, chunks: Chunks) -> Cut:
    return Cut(chunks.rows, chunks.segment_bytes // 16, ceil_div(len(shard), chunks.rows) * chunks.segments)


def scales_of(scales: Scales | None) -> fp8.Scales | None:
    if scales is None:
        return None
    a, weight = scales
    return fp8.Scales(Unaligned(a), int(a.numel() > 1), Unaligned(weight), int(weight.numel() > 1))


def gemm_constants(weight: torch.Tensor, workspace: Workspace, options: LaunchOptions, **fields: int) -> Constants:
    return constants_for(
        workspace.fabric.spec, block_m=options.block_m, block_n=options.block_n, block_k=options.block_k,
        transposed=not weight.is_contiguous(), accumulation=_accumulation(workspace, options), **fields,
    )  # fmt: skip


def _accumulation(workspace: Workspace, options: LaunchOptions) -> int:
    if not workspace.is_fp8:
        return fp8.PLAIN.value
    on_hopper = workspace.fabric.spec.arch == 90
    if options.fast_accum:
        return (fp8.BANKED if on_hopper else fp8.PLAIN).value
    fills_registers = options.block_m * options.block_n == 2 * HALF_SHARE.value * 32 * options.num_warps
    return (fp8.PROMOTED_SUBTILES if on_hopper and fills_registers else fp8.PROMOTED).value


def weight_tiles(weight: torch.Tensor, constants: Constants) -> TensorDescriptor:
    rows = constants.block_n // (2 if constants.accumulation == fp8.PROMOTED_SUBTILES.value else 1)
    if weight.is_contiguous():
        return TensorDescriptor.from_tensor(weight, [rows, constants.block_k])
    return TensorDescriptor.from_tensor(weight.T, [constants.block_k, rows])
