"""The operators' gradients, registered on import. The gather's backward is the reduce-scatter, and the reverse."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agg.api.library import (
    all_gather_matmul,
    all_gather_matmuls,
    all_gather_matmuls_and_columns,
    matmul_all_reduce,
    matmul_reduce_scatter,
    scaled_matmul_reduce_scatter,
    scatter_gradients,
    times_gathered,
    times_gathered_columns,
    unfused_gather,
    unfused_scatter,
)
from agg.api.operands import flat, joined, widened
from agg.api.workspace import by_handle
from agg.errors import BadInput


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Only a shard of A is kept, and gathered again for the weight's gradient."""
    ctx.save_for_backward(*inputs[:2])
    ctx.peers = inputs[2:4]


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (a_shard, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
    _refuse_fp8(a_shard)
    grad_a = matmul_reduce_scatter(grad, weight.T, *ctx.peers, []) if wanted[0] else None
    grad_weight = times_gathered(grad, a_shard, *ctx.peers) if wanted[1] else None
    return grad_a, grad_weight, *_no_gradients(wanted[2:])


def _save_for_several(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    """A gathered A that the caller asked for is kept in place of the shard, which spares the second gather."""
    a_shard, weights, *ctx.peers, _, ctx.keep = inputs[:6]
    ctx.save_for_backward(output[-1] if ctx.keep else a_shard, *weights)
    ctx.set_materialize_grads(False)


def _several_backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    (a, *weights), wanted = ctx.saved_tensors, ctx.needs_input_grad
    _refuse_fp8(a)
    leading = (a.shape[0] * (1 if ctx.keep else ctx.peers[1]), *a.shape[1:-1])
    grad, grad_gathered = _side_by_side(grads, weights, leading), grads[-1] if ctx.keep else None
    grad_a = _input_gradient(ctx, grad, weights, grad_gathered) if wanted[0] else None
    whole = None
    if any(wanted[1]):
        whole = flat(grad).T @ flat(a) if ctx.keep else times_gathered(grad, a, *ctx.peers)
    return grad_a, _by_weight(whole, weights), *_no_gradients(wanted[2:])


def _save_columns(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, weights, *ctx.peers, _ = inputs
    ctx.save_for_backward(output[-1], *weights)
    ctx.leading = output[0].shape[:-1]
    ctx.set_materialize_grads(False)


def _columns_backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    """The weights' gradient is the transpose of Aᵀ · dY, which is an all-gather + GEMM of the shards of Aᵀ."""
    (columns, *weights), wanted, world = ctx.saved_tensors, ctx.needs_input_grad, ctx.peers[1]
    grad, grad_gathered, whole = _side_by_side(grads, weights, ctx.leading), None, None
    if grads[-1] is not None:  # only in a second derivative
        rank = by_handle(ctx.peers[0]).fabric.rank
        around = rank * len(columns), (world - 1 - rank) * len(columns)
        grad_gathered = F.pad(grads[-1].T, around).unflatten(0, ctx.leading)
    grad_a = _input_gradient(ctx, grad, weights, grad_gathered) if wanted[0] else None
    if any(wanted[1]) and torch.is_grad_enabled():
        whole = (unfused_gather(columns, *ctx.peers, "") @ flat(grad)).T
    elif any(wanted[1]):
        whole = times_gathered_columns(flat(grad), columns, *ctx.peers)
    return grad_a, _by_weight(whole, weights), *_no_gradients(wanted[2:])


def _side_by_side(grads: list[Tensor | None], weights: list[Tensor], leading: Sequence[int]) -> Tensor:
    """The products are then one, whose gradient takes one reduce-scatter."""
    pairs = zip(grads, weights, strict=False)
    return joined([one.new_zeros(*leading, len(one)) if grad is None else grad for grad, one in pairs], -1)


def _input_gradient(ctx: Any, grad: Tensor, weights: list[Tensor], grad_gathered: Tensor | None) -> Tensor:
    grad_a = matmul_reduce_scatter(grad, joined(weights, 0).T, *ctx.peers, [])
    return grad_a if grad_gathered is None else grad_a + unfused_scatter(grad_gathered, *ctx.peers, "")


def _by_weight(whole: Tensor | None, weights: list[Tensor]) -> list[Tensor | None]:
    return [None] * len(weights) if whole is None else list(whole.split([len(weight) for weight in weights]))


def _refuse_fp8(a: Tensor) -> None:
    if a.dtype.itemsize == 1:
        raise BadInput("The FP8 operator has no backward pass. Call it under torch.no_grad().")


def _scatter_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (a, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
    _refuse_fp8(a)
    # Under `create_graph` grad mode is on, and each gradient must come from an operator with a backward of its own.
    if wanted[0] and wanted[1] and not torch.is_grad_enabled():
        grad_a, grad_weight = scatter_gradients(grad, a, weight, ctx.peers[0])
    else:
        grad_a = all_gather_matmul(grad, weight.T, *ctx.peers, []) if wanted[0] else None
        grad_weight = times_gathered(a, grad, *ctx.peers).T if wanted[1] else None
    return grad_a, grad_weight, *_no_gradients(wanted[2:])


def _times_gathered_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (left, shard), wanted, weight = ctx.saved_tensors, ctx.needs_input_grad, grad.contiguous()
    grad_left = all_gather_matmul(shard, weight, *ctx.peers, []) if wanted[0] else None
    grad_shard = matmul_reduce_scatter(left, weight.T, *ctx.peers, []) if wanted[1] else None
    return grad_left, grad_shard, None, None


def _save_for_all_reduce(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    a, weight, _, _, norm_weight, ctx.eps = inputs[:6]
    ctx.save_for_backward(a, weight, norm_weight, None if norm_weight is None else output[0])


def _all_reduce_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    """Every rank computes the same loss from the same result, so it has the whole gradient. Nothing travels."""
    if torch.is_grad_enabled():
        raise BadInput("matmul_all_reduce has no second derivative. Leave out create_graph=True.")
    (a, weight, norm_weight, hidden), wanted = ctx.saved_tensors, ctx.needs_input_grad
    grad, grad_norm_weight = grads[0], None
    if norm_weight is not None:
        scales = torch.rsqrt(widened(hidden).square().mean(-1, keepdim=True) + ctx.eps)
        unit, weighted = hidden * scales, widened(grads[1]) * norm_weight
        grad = (grad + scales * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))).to(a.dtype)
        grad_norm_weight = flat(grads[1] * unit).sum(0).to(a.dtype) if wanted[4] else None
    return (
        grad @ weight if wanted[0] else None,
        flat(grad).T @ flat(a) if wanted[1] else None,
        flat(grad).sum(0) if wanted[2] else None,
        grad if wanted[3] else None,
        grad_norm_weight,
        *_no_gradients(wanted[5:]),
    )


def _save_peers(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.peers = inputs[1:3]


def _no_gradients(wanted: tuple[Any, ...]) -> list[Any]:
    """torch takes an empty list of options for a list of tensors, and wants one back."""
    return [[] if isinstance(one, list) else None for one in wanted]


all_gather_matmul.register_autograd(_gather_backward, setup_context=_save)
matmul_reduce_scatter.register_autograd(_scatter_backward, setup_context=_save)
scaled_matmul_reduce_scatter.register_autograd(_scatter_backward, setup_context=_save)
times_gathered.register_autograd(_times_gathered_backward, setup_context=_save)
all_gather_matmuls.register_autograd(_several_backward, setup_context=_save_for_several)
all_gather_matmuls_and_columns.register_autograd(_columns_backward, setup_context=_save_columns)
matmul_all_reduce.register_autograd(_all_reduce_backward, setup_context=_save_for_all_reduce)
unfused_gather.register_autograd(
    lambda ctx, grad: (unfused_scatter(grad, *ctx.peers, ""), None, None, None), setup_context=_save_peers
)
unfused_scatter.register_autograd(
    lambda ctx, grad: (unfused_gather(grad, *ctx.peers, ""), None, None, None), setup_context=_save_peers
)
