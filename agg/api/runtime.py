"""What the public operators do with real tensors. Importing it defines the kernels."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from agg.errors import BadInput
from agg.fabric.control import GivenUp
from agg.fabric.cuda import bind_thread
from agg.fabric.memory import sharing_lack_of_memory
from agg.fabric.users import join_group, leave_group
from agg.ops.all_gather_gemm import Scales, all_gather_gemm
from agg.ops.gemm_reduce_scatter import gemm_reduce_scatter
from agg.ops.launching import prepare_gather
from agg.ops.workspace import Workspace as Buffers
from agg.plan.options import KernelOptions

if TYPE_CHECKING:
    from agg.api.workspace import Workspace


def open_buffers(asked: "Workspace", group: dist.ProcessGroup, timeout_s: float) -> Buffers:
    sizes = {"max_rows": asked.max_rows, "k": asked.k, "n": asked.n, "dtype": str(asked.dtype)}
    fabric = join_group(group, asked.device, timeout_s, sizes)
    try:
        with sharing_lack_of_memory(fabric.control):
            return Buffers(fabric, asked.max_rows, asked.k, asked.dtype, asked.n)
    except GivenUp as reason:
        leave_group(fabric)
        raise torch.OutOfMemoryError(
            f"{reason} The workspace needs {asked.max_rows} rows of {max(asked.k, asked.n)}. Lower max_rows."
        ) from None


def close_buffers(buffers: Buffers) -> None:
    buffers.close()
    leave_group(buffers.fabric)


def _begin(name: str, tensor: torch.Tensor, buffers: Buffers) -> torch.Tensor:
    """Readies this thread for a launch, and returns the input as a matrix that the kernels can read."""
    if buffers.fabric.device.type == "cuda":
        bind_thread(buffers.fabric.device)
    if tensor.dim() < 2 or not tensor.numel():
        raise BadInput(
            f"{name} has shape {tuple(tensor.shape)}. It needs two or more dimensions, none of them empty."
        )
    rows = tensor if tensor.dim() == 2 else tensor.flatten(0, -2)
    if rows.stride() != (rows.shape[1], 1) or rows.data_ptr() % 16:
        return rows.clone(memory_format=torch.contiguous_format)
    return rows


def _check_weight(weight: torch.Tensor) -> None:
    if weight.dim() != 2:
        raise BadInput(f"weight has shape {tuple(weight.shape)}. It must be N rows of K, as in torch.nn.Linear.")


def gather_matmul(
    buffers: Buffers,
    a_shard: torch.Tensor,
    weight: torch.Tensor,
    scale_a: torch.Tensor | None,
    scale_weight: torch.Tensor | None,
    options: KernelOptions,
) -> torch.Tensor:
    shard, world = _begin("a_shard", a_shard, buffers), buffers.fabric.world
    _check_weight(weight)
    if (scale_a is None) != (scale_weight is None):
        raise BadInput("scale_a and scale_weight go together. Give both for FP8, and otherwise neither.")
    scales = None if scale_a is None or scale_weight is None else Scales(scale_a, scale_weight)
    out = shard.new_empty(world * len(a_shard), *a_shard.shape[1:-1], len(weight), dtype=buffers.out_dtype)
    all_gather_gemm(shard, weight, out if out.dim() == 2 else out.flatten(0, -2), buffers, options, scales)
    return out


def matmul_scatter(buffers: Buffers, a: torch.Tensor, weight: torch.Tensor, options: KernelOptions) -> torch.Tensor:
    rows, world = _begin("a", a, buffers), buffers.fabric.world
    _check_weight(weight)
    if len(a) % world:
        raise BadInput(f"a has shape {tuple(a.shape)}. Its first dimension must divide among the {world} ranks.")
    out = a.new_empty(len(a) // world, *a.shape[1:-1], len(weight))
    gemm_reduce_scatter(rows, weight, out if out.dim() == 2 else out.flatten(0, -2), buffers, options)
    return out


def gather(buffers: Buffers, a_shard: torch.Tensor) -> torch.Tensor:
    """As `gathered`."""
    prepare_gather(_begin("a_shard", a_shard, buffers), buffers)()
    return gathered(buffers, a_shard)


def gathered(buffers: Buffers, a_shard: torch.Tensor) -> torch.Tensor:
    """All ranks' rows as the latest call gathered them, in the workspace's own memory: valid until the next."""
    width = a_shard.shape[-1]
    return buffers.gathered(buffers.fabric.world * a_shard.numel() // width, width)
