"""The operators: all-gather + GEMM in one launch, and the all-gather alone."""

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from agg.errors import BadInput
from agg.kernels.fused import all_gather_gemm_kernel, all_gather_kernel
from agg.kernels.launch import copy_constants, row_vectors, words
from agg.ops.workspace import Workspace
from agg.plan.options import KernelOptions


def all_gather_gemm(
    shard: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    workspace: Workspace,
    options: KernelOptions,
    ctas: int | None = None,
) -> None:
    """out = all_gather(shard) · weightᵀ, on the current stream and without waiting for it.

    Collective. `ctas` is one per SM unless given; 0 compiles and loads the kernel and runs nothing.
    """
    spec = workspace.fabric.spec
    m = _check_shard(shard, workspace)
    n, k = len(weight), workspace.k
    _check_matrix("weight", weight, (n, k), workspace)
    _check_matrix("out", out, (m, n), workspace)
    if not 0 < options.comm_ctas < spec.sm_count:
        raise BadInput(f"{options.comm_ctas} communication SMs is out of range. Use 1 to {spec.sm_count - 1}.")
    a_tile = [options.block_m, options.block_k]
    all_gather_gemm_kernel[(spec.sm_count if ctas is None else ctas,)](
        *_gather_arguments(shard, workspace, options),
        TensorDescriptor.from_tensor(shard, a_tile),
        TensorDescriptor.from_tensor(workspace.gathered(m), a_tile),
        TensorDescriptor.from_tensor(weight, [options.block_n, options.block_k]),
        TensorDescriptor.from_tensor(out, [options.block_m, options.block_n]),
        n, k, options.group_m, options.comm_ctas, int(options.rejoin),
        BLOCK_M=options.block_m, BLOCK_N=options.block_n, BLOCK_K=options.block_k, TMA=spec.arch >= 90,
        **copy_constants(spec), num_warps=options.num_warps, num_stages=options.num_stages,
    )  # fmt: skip


def all_gather(shard: torch.Tensor, workspace: Workspace, options: KernelOptions, ctas: int | None = None) -> None:
    """Fill the workspace's gathered A, with every CTA copying. Otherwise as `all_gather_gemm`."""
    spec = workspace.fabric.spec
    _check_shard(shard, workspace)
    all_gather_kernel[(spec.sm_count if ctas is None else ctas,)](
        *_gather_arguments(shard, workspace, options),
        BLOCK_M=options.block_m,
        **copy_constants(spec),
        num_warps=8,
    )


def _gather_arguments(shard: torch.Tensor, workspace: Workspace, options: KernelOptions) -> tuple[object, ...]:
    fabric = workspace.fabric
    row_bytes = workspace.k * shard.element_size()
    chunk_rows = min(max(1, options.chunk_kib * 1024 // row_bytes), options.block_m)
    return (
        workspace.state, words(workspace.mailbox.local), workspace.mailbox.addresses,
        *fabric.alarm.kernel_arguments,
        fabric.link_free_at_ns, fabric.ns_per_row(row_bytes),
        fabric.rank, fabric.world, len(shard),
        words(shard), words(workspace.buffer.local), workspace.buffer.addresses, row_vectors(shard), chunk_rows,
    )  # fmt: skip


def _check_shard(shard: torch.Tensor, workspace: Workspace) -> int:
    """Returns M."""
    workspace.check()
    _check_matrix("shard", shard, (len(shard), workspace.k), workspace)
    most = workspace.max_rows // workspace.fabric.world
    if len(shard) > most:
        raise BadInput(f"shard has {len(shard)} rows, and the workspace holds {most} per rank. Make a larger one.")
    return len(shard) * workspace.fabric.world


def _check_matrix(name: str, matrix: torch.Tensor, shape: tuple[int, int], workspace: Workspace) -> None:
    if matrix.shape != shape or 0 in shape:
        raise BadInput(f"{name} has shape {tuple(matrix.shape)}. It must be {shape}, and not empty.")
    if (matrix.dtype, matrix.device) != (workspace.dtype, workspace.fabric.device):
        raise BadInput(
            f"{name} is {matrix.dtype} on {matrix.device}. "
            f"It must be {workspace.dtype} on {workspace.fabric.device}, as the workspace is."
        )
    if shape[1] * matrix.element_size() % 16:
        raise BadInput(f"{name} has {shape[1]} columns, which do not make 16-byte rows. Pad it.")
    if matrix.stride() != (shape[1], 1) or matrix.data_ptr() % 16:
        raise BadInput(
            f"{name} is a transposed, sliced or unaligned view (strides {matrix.stride()}). "
            f"Pass {name}.clone(memory_format=torch.contiguous_format)."
        )
