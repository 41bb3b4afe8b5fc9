"""The operators' gradients, registered on import. The gather's backward is the reduce-scatter, and the reverse."""

from typing import Any

import torch
from torch import Tensor

from agg.api.library import (
    all_gather_matmul,
    all_gather_matmuls,
    matmul_all_reduce,
    matmul_reduce_scatter,
    scaled_matmul_reduce_scatter,
    scatter_gradients,
    times_gathered,
    unfused_gather,
    unfused_scatter,
)
from agg.api.operands import flat, joined, widened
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
    """Side by side, the products are one, whose gradient takes one reduce-scatter."""
    (a, *weights), wanted = ctx.saved_tensors, ctx.needs_input_grad
    _refuse_fp8(a)
    leading = (a.shape[0] * (1 if ctx.keep else ctx.peers[1]), *a.shape[1:-1])
    parts = [
        a.new_zeros(*leading, len(one)) if grad is None else grad for grad, one in zip(grads, weights, strict=False)
    ]
    grad, grad_a, grad_weights = joined(parts, -1), None, [None] * len(weights)
    if wanted[0]:
        grad_a = matmul_reduce_scatter(grad, joined(weights, 0).T, *ctx.peers, [])
        if ctx.keep and grads[-1] is not None:
            grad_a = grad_a + unfused_scatter(grads[-1], *ctx.peers, "")
    if any(wanted[1]):
        whole = flat(grad).T @ flat(a) if ctx.keep else times_gathered(grad, a, *ctx.peers)
        grad_weights = list(whole.split([len(weight) for weight in weights]))
    return grad_a, grad_weights, *_no_gradients(wanted[2:])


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
matmul_all_reduce.register_autograd(_all_reduce_backward, setup_context=_save_for_all_reduce)
unfused_gather.register_autograd(
    lambda ctx, grad: (unfused_scatter(grad, *ctx.peers, ""), None, None, None), setup_context=_save_peers
)
unfused_scatter.register_autograd(
    lambda ctx, grad: (unfused_gather(grad, *ctx.peers, ""), None, None, None), setup_context=_save_peers
)
