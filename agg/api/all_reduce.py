"""The end of a tensor-parallel block that has no sequence parallelism."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from agg.api import library
from agg.api.arguments import Caller, check_operands, check_types, make_caller
from agg.api.checkpointed import call_operator
from agg.api.dtensors import local_part, mesh_of, why_uneven
from agg.api.operands import is_unobserved
from agg.api.products import _why_unfused, autocast
from agg.api.workspace import Workspace, by_handle
from agg.config.options import KernelOptions

_LARGEST_EPS = 3e38  # the kernel takes it in float32


def matmul_all_reduce(
    a: Tensor,
    weight: Tensor,
    workspace: Workspace,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    strict: bool = False,
    options: KernelOptions | None = None,
) -> Any:
    """`hidden`: all ranks' sum of `linear(a, weight)`, plus `bias` and `residual`. Collective.

    With `norm_weight` the result is `(rms_norm(hidden, norm_weight, eps), hidden)`. `weight` is N × K. The other
    tensors must be the same on every rank, and so then are the result's bits. What the kernel cannot take runs
    unfused, unless `strict`.
    """
    caller = make_caller(workspace, options, strict)
    check_types(caller, "a", a, [weight], [bias])
    for name, given in (("residual", residual), ("norm_weight", norm_weight)):
        if given is not None and not isinstance(given, Tensor):
            caller.refuse(f"{name} is a {type(given).__name__}. Pass a Tensor.")
    mesh = mesh_of(caller, [a, weight, bias, residual, norm_weight])
    own, part = autocast(local_part(a, Shard(a.dim() - 1))), autocast(local_part(weight, Shard(1)))
    extras = [None if one is None else local_part(one, Replicate()) for one in (bias, residual, norm_weight)]
    outs = all_reduce_product(caller, own, part, extras, eps, why_uneven([a, weight], -1, workspace.world_size))
    if mesh:
        outs = [DTensor.from_local(out, mesh, [Replicate()]) for out in outs]
    return outs[0] if norm_weight is None else (outs[1], outs[0])


def all_reduce_product(
    caller: Caller, a: Tensor, weight: Tensor, extras: list[Any], eps: float, obstacle: str | None
) -> list[Tensor]:
    """On a rank's own tensors. `extras` are the bias, the residual and the norm's weight, each of them or None."""
    workspace = caller.workspace
    _check(caller, a, weight, extras, eps)
    bias, residual, norm_weight = [None if one is None else one.to(a.dtype) for one in extras]
    if workspace._nodes > 1:
        obstacle = "the all-reduce is fused only within one node"
    reason = _why_unfused(caller, a, [weight], obstacle)
    if reason is None and is_unobserved(a, weight, bias, residual, norm_weight):
        return by_handle(workspace._handle).matmul_all_reduce(
            a, weight, caller.options, bias, residual, norm_weight, eps
        )
    options = library.encode(caller.options, workspace._arch)
    operands = a, weight, bias, residual, norm_weight
    return call_operator("matmul_all_reduce", *operands, float(eps), workspace._handle, options, reason)


def _check(caller: Caller, a: Tensor, weight: Tensor, extras: list[Any], eps: float) -> None:
    if a.dtype.itemsize == 1:
        caller.refuse(f"a is {a.dtype}, which matmul_all_reduce does not take. Use bfloat16 or float16.")
    check_operands(caller, "a", a, a.shape[-1], [weight], extras[:1])
    n = weight.shape[0]
    for name, given, shape in (("residual", extras[1], (*a.shape[:-1], n)), ("norm_weight", extras[2], (n,))):
        if given is not None and (tuple(given.shape), given.device) != (shape, a.device):
            caller.refuse(f"{name} has shape {tuple(given.shape)} on {given.device}. Use {shape} on {a.device}.")
    if isinstance(eps, bool) or not isinstance(eps, int | float) or not 0 <= eps <= _LARGEST_EPS:
        caller.refuse(f"eps cannot be {eps!r}. Use a small number from 0 up, such as 1e-6.")
