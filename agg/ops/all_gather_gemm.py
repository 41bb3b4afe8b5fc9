"""All-gather + GEMM in one launch."""

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from agg.kernels.fused import all_gather_gemm_kernel
from agg.kernels.launch import KernelCall, assembler, copy_constants, row_vectors
from agg.ops.open_options import close_options
from agg.ops.operands import check_matrix, check_shard, copy_arguments
from agg.ops.workspace import Workspace
from agg.plan.chunks import Chunks, ceil_div, cut_chunks
from agg.plan.options import KernelOptions, LaunchOptions
from agg.plan.shapes import Shape


def all_gather_gemm(
    shard: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: KernelOptions | LaunchOptions,
) -> None:
    """out = all_gather(shard) · weightᵀ, on the current stream and without waiting for it. Collective."""
    workspace.check()
    key = (options, _layout(shard), _layout(weight), _layout(out))
    launch = workspace.launches.get(key)
    if launch is None:
        shape = Shape(check_shard(shard, workspace), max(1, len(weight)), workspace.k)
        options = close_options(options, workspace.problem("ag-gemm", shape))
        launch = workspace.remember(key, all_gather_gemm_call(shard, weight, out, workspace, options).bind())
    launch()


def _layout(matrix: torch.Tensor) -> tuple[object, ...]:
    """All that the checks and the launch read of a tensor. An address belongs to one device."""
    return matrix.data_ptr(), matrix.shape, matrix.stride(), matrix.dtype


def all_gather_gemm_call(
    shard: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: LaunchOptions,
    marks: torch.Tensor | None = None,
) -> KernelCall:
    """Checks the operands. With `marks`, the launch traces itself into them."""
    fabric = workspace.fabric
    spec, roles = fabric.spec, options.roles(fabric.nodes)
    m = check_shard(shard, workspace)
    n, k = len(weight), workspace.k
    check_matrix("weight", weight, (n, k), workspace)
    check_matrix("out", out, (m, n), workspace)
    options.check(spec, workspace.shard_bytes, fabric.nodes)
    chunks = chunks_of(shard, options)
    group_chunks = max(1, options.group_m * options.block_m // chunks.rows)
    stage_ctas = min(roles.comm_ctas + options.stage_helpers, spec.sm_count)
    # With helpers enough, the communication CTAs are left free to pull the head of the first shard.
    pieces = stage_ctas - roles.comm_ctas if 2 * stage_ctas >= 5 * roles.comm_ctas else stage_ctas
    tiles = ceil_div(m, options.block_m) * ceil_div(n, options.block_n)
    a_tile = [options.block_m, options.block_k]
    return KernelCall(
        all_gather_gemm_kernel, spec.sm_count,
        *copy_arguments(shard, workspace, roles, pieces, chunks, group_chunks),
        TensorDescriptor.from_tensor(shard, a_tile),
        TensorDescriptor.from_tensor(workspace.gathered(m), a_tile),
        TensorDescriptor.from_tensor(weight, [options.block_n, options.block_k]),
        TensorDescriptor.from_tensor(out, [options.block_m, options.block_n // 2]),
        out, row_vectors(out), options.group_m,
        min(options.split_tiles, tiles), options.split_parts, int(options.taper_parts), workspace.partial_sums,
        roles.comm_ctas, stage_ctas, int(options.rejoin), int(options.lockstep),
        marks, 0 if marks is None else len(marks) - spec.sm_count,
        options.block_m, options.block_n, options.block_k, *copy_constants(spec), bool(fabric.library),
        library=fabric.library, num_warps=options.num_warps, num_stages=options.num_stages,
        **assembler(options.opt_level),
    )  # fmt: skip


def chunks_of(shard: torch.Tensor, options: LaunchOptions) -> Chunks:
    """At most one row block high, so that a chunk counts towards two blocks at most."""
    return cut_chunks(min(len(shard), options.block_m), shard[0].nbytes, options.chunk_kib * 1024)
