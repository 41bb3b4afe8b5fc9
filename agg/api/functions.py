"""The two operators of a tensor-parallel layer."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from agg.api import library
from agg.api.workspace import Workspace, by_handle, check_is_workspace
from agg.config.options import KernelOptions
from agg.errors import BadInput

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

    `weight` is N × K, contiguous or transposed. FP8 operands give bf16, and need both scales: float32 tensors of
    one value, or one per row.
    """
    tensors = {"a_shard": a_shard, "weight": weight}
    if scale_a is not None:
        tensors["scale_a"] = scale_a
    if scale_weight is not None:
        tensors["scale_weight"] = scale_weight
    options = _checked(workspace, options, tensors)
    a_shard, weight = _autocast(a_shard), _autocast(weight)
    if _is_plain(a_shard, weight):
        return by_handle(workspace._handle).gather_matmul(a_shard, weight, options, scale_a, scale_weight)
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
    options = _checked(workspace, options, {"a": a, "weight": weight})
    a, weight = _autocast(a), _autocast(weight)
    if _is_plain(a, weight):
        return by_handle(workspace._handle).matmul_scatter(a, weight, options)
    code = library.encode(options, workspace._arch)
    return library.matmul_reduce_scatter(a, weight, workspace._handle, workspace.world_size, code)


def _checked(workspace: Workspace, options: KernelOptions | None, tensors: dict[str, Any]) -> KernelOptions:
    check_is_workspace(workspace)
    if refusal := _refusal(options, tensors):
        if not torch.compiler.is_compiling():
            by_handle(workspace._handle).count_refusal()
        raise BadInput(refusal)
    return _OPEN_OPTIONS if options is None else options


def _refusal(options: object, tensors: dict[str, Any]) -> str | None:
    if options is not None and not isinstance(options, KernelOptions):
        return f"options is a {type(options).__name__}. Pass an agg.KernelOptions."
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            return f"{name} is a {type(tensor).__name__}. Pass a Tensor."
    if torch.compiler.is_compiling():
        return None
    # A tangent would be dropped without a word.
    if torch._C._are_functorch_transforms_active() or (
        forward_ad._current_level >= 0
        and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors.values())
    ):
        return "agg's operators support neither forward-mode AD nor torch.func. Use backward() or autograd.grad."
    return None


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
