"""The functions of a tensor-parallel layer."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor, Replicate, Shard

from agg.api.arguments import (
    Scales,
    check_operands,
    check_types,
    checked_dim,
    make_caller,
    one_per_weight,
)
from agg.api.dtensors import as_dtensor, local_part, local_replica, mesh_of, sharded_dim, whole_length, why_uneven
from agg.api.operands import PLAIN_TYPES
from agg.api.products import all_reduce_product, autocast, gather_products, own_chunk, scatter_product, with_bias
from agg.api.workspace import BaseWorkspace, by_handle
from agg.config.options import OPEN_OPTIONS, KernelOptions

_GATHER, _SCATTER, _ALL_REDUCE = range(3)


def all_gather_matmul(
    a_shard: Tensor,
    weight: Tensor | Sequence[Tensor],
    workspace: BaseWorkspace,
    *,
    bias: Tensor | Sequence[Tensor | None] | None = None,
    gather_dim: int = 0,
    return_gathered: bool = False,
    strict: bool = False,
    options: KernelOptions | None = None,
    scale_a: Tensor | None = None,
    scale_weight: Tensor | Sequence[Tensor] | None = None,
) -> Any:
    """`linear(all_gather(a_shard, gather_dim), weight, bias)`. Collective.

    `weight` is N × K. A list of weights shares one gather, takes lists as `bias` and `scale_weight`, and gives a
    list. With `return_gathered` the result is `(product, gathered A)`. What the kernel cannot take runs unfused,
    unless `strict`. FP8 operands give bf16, and need both scales: float32, of one value or of one per row.
    """
    plain = None
    if bias is None and gather_dim == 0 and not (return_gathered or strict):
        plain = _plain_call(_GATHER, a_shard, weight, workspace, options, scale_a, scale_weight)
        if plain and plain in (opened := by_handle(workspace._handle)).meetings.plain_calls:
            return opened.gather_matmul(a_shard, weight, options or OPEN_OPTIONS, scale_a, scale_weight)  # type: ignore[arg-type]
    caller, several = make_caller(workspace, options, strict), isinstance(weight, list | tuple)
    weights: Any = weight if several else [weight]
    biases: list[Any] = one_per_weight(caller, "bias", bias, len(weights)) if several else [bias]
    scale_weights = (
        one_per_weight(caller, "scale_weight", scale_weight, len(weights)) if several else [scale_weight]
    )
    check_types(caller, "a_shard", a_shard, weights, biases, scale_a, scale_weights)
    mesh = mesh_of(caller, [a_shard, *weights, *biases, scale_a, *scale_weights])
    dim = sharded_dim(a_shard, checked_dim(caller, "gather_dim", gather_dim, a_shard))
    a, parts = autocast(local_part(a_shard, Shard(dim))), [autocast(local_part(one, Shard(0))) for one in weights]
    length = whole_length(a_shard, dim) if isinstance(a_shard, DTensor) else None
    k = a.shape[-1] if dim < a.dim() - 1 else length or (weights[0].shape[-1] if weights[0].dim() else 0)
    scales = _local_scales(scale_a, dim if dim < a.dim() - 1 else None, scale_weights, sharded=True)
    biases = [None if one is None else local_part(one, Shard(0)) for one in biases]
    check_operands(caller, "a_shard", a, k, parts, biases, scales)
    obstacle = why_uneven(weights, 0, workspace.world_size)
    products, gathered, as_given = gather_products(
        caller, a, parts, dim, length=length, keep=return_gathered, scales=scales, obstacle=obstacle
    )
    if plain and as_given:
        by_handle(workspace._handle).meetings.remember_plain(plain)
    products = [with_bias(product, one) for product, one in zip(products, biases, strict=True)]
    if mesh:
        features = [len(one) * (1 if isinstance(one, DTensor) else workspace.world_size) for one in weights]
        products = [as_dtensor(one, mesh, a.dim() - 1, n) for one, n in zip(products, features, strict=True)]
    result = products if several else products[0]
    return result if gathered is None else (result, _as_whole(gathered, a_shard))


def matmul_reduce_scatter(
    a: Tensor,
    weight: Tensor,
    workspace: BaseWorkspace,
    *,
    bias: Tensor | None = None,
    scatter_dim: int = 0,
    strict: bool = False,
    options: KernelOptions | None = None,
    scale_a: Tensor | None = None,
    scale_weight: Tensor | None = None,
) -> Tensor:
    """This rank's `torch.chunk`, along `scatter_dim`, of `bias` plus all ranks' `linear(a, weight)`. Collective.

    `weight` is N × K. A fused result repeats bit for bit. `strict` and the scales are as for `all_gather_matmul`.
    """
    plain = None
    if bias is None and scatter_dim == 0 and not strict:
        plain = _plain_call(_SCATTER, a, weight, workspace, options, scale_a, scale_weight)
        if plain and plain in (opened := by_handle(workspace._handle)).meetings.plain_calls:
            return opened.matmul_scatter(a, weight, options or OPEN_OPTIONS, scale_a, scale_weight)
    caller = make_caller(workspace, options, strict)
    check_types(caller, "a", a, [weight], [bias], scale_a, [scale_weight])
    mesh = mesh_of(caller, [a, weight, bias, scale_a, scale_weight])
    dim, last = checked_dim(caller, "scatter_dim", scatter_dim, a), a.dim() - 1
    own, part = autocast(local_part(a, Shard(last))), autocast(local_part(weight, Shard(1)))
    scales = _local_scales(scale_a, None, [scale_weight], sharded=False)
    check_operands(caller, "a", own, own.shape[-1], [part], [bias], scales)
    obstacle = why_uneven([a, weight], -1, workspace.world_size)
    out, as_given = scatter_product(caller, own, part, dim, scales=scales, obstacle=obstacle)
    if plain and as_given:
        by_handle(workspace._handle).meetings.remember_plain(plain)
    length = weight.shape[0] if dim == last else a.shape[dim]
    if bias is not None:
        bias = local_replica(bias)
        out = with_bias(out, bias.narrow(0, *own_chunk(length, workspace)) if dim == last else bias)
    return as_dtensor(out, mesh, dim, length) if mesh else out


def matmul_all_reduce(
    a: Tensor,
    weight: Tensor,
    workspace: BaseWorkspace,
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
    plain = None if strict else _plain_call(_ALL_REDUCE, a, weight, workspace, options, None, None)
    plain = plain and _are_plain_extras(a, bias, residual, norm_weight, eps) and (plain, eps)
    if plain and plain in (opened := by_handle(workspace._handle)).meetings.plain_calls:
        outs = opened.matmul_all_reduce(a, weight, options or OPEN_OPTIONS, bias, residual, norm_weight, eps)
        return outs[0] if norm_weight is None else (outs[1], outs[0])
    caller = make_caller(workspace, options, strict)
    check_types(caller, "a", a, [weight], [bias])
    for name, given in (("residual", residual), ("norm_weight", norm_weight)):
        if given is not None and not isinstance(given, Tensor):
            caller.refuse(f"{name} is a {type(given).__name__}. Pass a Tensor.")
    mesh = mesh_of(caller, [a, weight, bias, residual, norm_weight])
    own, part = autocast(local_part(a, Shard(a.dim() - 1))), autocast(local_part(weight, Shard(1)))
    extras = [None if one is None else local_part(one, Replicate()) for one in (bias, residual, norm_weight)]
    obstacle = why_uneven([a, weight], -1, workspace.world_size)
    outs, fused = all_reduce_product(caller, own, part, extras, eps, obstacle)
    if plain and fused:
        by_handle(workspace._handle).meetings.remember_plain(plain)
    if mesh:
        outs = [DTensor.from_local(out, mesh, [Replicate()]) for out in outs]
    return outs[0] if norm_weight is None else (outs[1], outs[0])


def _plain_call(
    kind: int, a: Any, weight: Any, workspace: Any, options: Any, scale_a: Any, scale_weight: Any
) -> Hashable:
    """All that the checks read of a call, if nothing records, traces or casts it. Otherwise None.

    Every call of a served model comes through here, so it is kept short.
    """
    if (
        torch.compiler.is_compiling()
        or type(a) is not Tensor
        or type(weight) not in PLAIN_TYPES
        or not isinstance(workspace, BaseWorkspace)
        or not (options is None or type(options) is KernelOptions)
        or ((a.requires_grad or weight.requires_grad) and torch.is_grad_enabled())
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_any_autocast_enabled()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return None
    sizes: Hashable = (shape := a.shape)
    # Once no hosts need meet, the checks ask only that there are rows, and that a reduce-scatter can divide them.
    if by_handle(workspace._handle).meetings.is_warm and len(shape) > 1 and 0 not in shape:
        sizes = shape[-1] if kind != _SCATTER or not shape[0] % workspace.world_size else shape
    if scale_a is None and scale_weight is None:
        return kind, sizes, weight.shape, a.dtype
    if type(scale_a) in PLAIN_TYPES and type(scale_weight) in PLAIN_TYPES:
        fits_any_rows = scale_a.numel() == 1 or scale_a.shape in ((*shape[:-1], 1), shape[:-1])
        return kind, sizes, weight.shape, a.dtype, fits_any_rows or (shape, scale_a.shape), scale_weight.shape
    return None


def _are_plain_extras(a: Any, bias: Any, residual: Any, norm_weight: Any, eps: Any) -> bool:
    """Whether an all-reduce needs no cast of these, and its launch checks all else about them."""
    for extra in (bias, residual, norm_weight):
        if extra is not None and (
            type(extra) not in PLAIN_TYPES
            or extra.dtype != a.dtype
            or (extra.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return type(eps) is float and (residual is None or residual.shape[:-1] == a.shape[:-1])


def _local_scales(scale_a: Any, dim: int | None, scale_weights: Sequence[Any], sharded: bool) -> Scales | None:
    """A's scales are divided along `dim`, if at all, and the weights' by row if they are `sharded`."""

    def own(scale: Tensor, along: int | None) -> Tensor:
        return local_part(scale, Replicate() if along is None or scale.numel() == 1 else Shard(along))

    if scale_a is None:
        return None
    rows = [int(one.dim() == 2 and one.shape[0] == 1) if sharded else None for one in scale_weights]
    return Scales(own(scale_a, dim), [own(one, along) for one, along in zip(scale_weights, rows, strict=True)])


def _as_whole(gathered: Tensor, a_shard: Tensor) -> Tensor:
    """The operator adds up the ranks' gradients, and those of a replicated DTensor are each the whole one."""
    if not isinstance(a_shard, DTensor):
        return gathered
    if gathered.requires_grad and a_shard.requires_grad:
        return autocast(a_shard.redistribute(placements=[Replicate()]))
    return DTensor.from_local(gathered.detach(), a_shard.device_mesh, [Replicate()])
