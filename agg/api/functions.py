"""The two operators of a tensor-parallel layer."""

import torch
from torch import Tensor

from agg.api import library
from agg.api.workspace import Workspace
from agg.errors import BadInput
from agg.plan.options import KernelOptions

_OPEN_OPTIONS = KernelOptions()
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def all_gather_matmul(
    a_shard: Tensor,
    weight: Tensor,
    workspace: Workspace,
    *,
    options: KernelOptions | None = None,
    scale_a: Tensor | None = None,
    scale_weight: Tensor | None = None,
) -> Tensor:
    """`linear(all_gather(a_shard), weight)`, gathered along the first dimension. Collective.

    `weight` is N × K, contiguous or transposed. FP8 operands need both scales, each one float32 or one per row,
    and give bf16.
    """
    options = _checked(a_shard, weight, workspace, options)
    for name, scale in (("scale_a", scale_a), ("scale_weight", scale_weight)):
        if scale is not None and not isinstance(scale, Tensor):
            raise BadInput(f"{name} is a {type(scale).__name__}. Pass a float32 Tensor on the workspace's device.")
    a_shard, weight = _autocast(a_shard), _autocast(weight)
    if _is_plain(a_shard, weight):
        return workspace._runtime.gather_matmul(workspace._buffers, a_shard, weight, scale_a, scale_weight, options)
    code = library.encode(options, workspace._arch)
    return library.all_gather_matmul(
        a_shard, weight, workspace._handle, workspace.world_size, code, scale_a, scale_weight
    )


def matmul_reduce_scatter(
    a: Tensor, weight: Tensor, workspace: Workspace, *, options: KernelOptions | None = None
) -> Tensor:
    """This rank's part, along the first dimension, of all ranks' sum of `linear(a, weight)`. Collective.

    `weight` is N × K, contiguous or transposed. The result repeats bit for bit.
    """
    options = _checked(a, weight, workspace, options)
    a, weight = _autocast(a), _autocast(weight)
    if _is_plain(a, weight):
        return workspace._runtime.matmul_scatter(workspace._buffers, a, weight, options)
    code = library.encode(options, workspace._arch)
    return library.matmul_reduce_scatter(a, weight, workspace._handle, workspace.world_size, code)


def _checked(a: Tensor, weight: Tensor, workspace: Workspace, options: KernelOptions | None) -> KernelOptions:
    options = _OPEN_OPTIONS if options is None else options
    given = (("the input", a, Tensor), ("weight", weight, Tensor), ("workspace", workspace, Workspace))
    for name, value, kind in (*given, ("options", options, KernelOptions)):
        if not isinstance(value, kind):
            raise BadInput(f"{name} is a {type(value).__name__}. Pass a {kind.__name__}.")
    return options


def _autocast(operand: Tensor) -> Tensor:
    """As `torch.autocast` treats the operands of `linear`."""
    if torch._C._is_any_autocast_enabled() and operand.dtype in _AUTOCAST_DTYPES:
        kind = operand.device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            return operand.to(torch.get_autocast_dtype(kind))
    return operand


def _is_plain(a: Tensor, weight: Tensor) -> bool:
    """Whether nothing records or traces this call, which can then skip the dispatcher's cost."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    recorded = torch.is_grad_enabled() and (a.requires_grad or weight.requires_grad)
    return not recorded and type(a) is Tensor and type(weight) in (Tensor, torch.nn.Parameter)
