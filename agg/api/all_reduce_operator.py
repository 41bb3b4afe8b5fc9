"""`torch.ops.agg.matmul_all_reduce`, and its gradient.

Every rank computes the same loss from the same result, and so has the whole gradient. The way back crosses no link.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._library.effects import EffectType

from agg.api import library
from agg.api.backward import _no_gradients
from agg.api.operands import flat
from agg.api.workspace import by_handle
from agg.errors import BadInput


@torch.library.custom_op("agg::matmul_all_reduce", mutates_args=())
def matmul_all_reduce(
    a: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    handle: int,
    options: list[int],
    unfused: str | None,
) -> list[Tensor]:
    """The hidden state and, with a norm, the normed one. `unfused` is a reason to use the process group."""
    if unfused is None:
        return by_handle(handle).matmul_all_reduce(
            a, weight, library._decode(*options), bias, residual, norm_weight, eps
        )
    opened, partial = library._warned(handle, unfused), F.linear(a, weight)
    # In two steps, which gives every rank the same bits whatever the group's back end.
    padded = F.pad(flat(partial), (0, 0, 0, -len(flat(partial)) % opened.fabric.world))
    summed = opened.unfused_gather(opened.unfused_scatter(padded))[: len(flat(partial))].view(partial.shape)
    hidden = sum((one for one in (bias, residual) if one is not None), _wide(summed)).to(a.dtype, copy=True)
    if norm_weight is None:
        return [hidden]
    return [hidden, F.rms_norm(_wide(hidden), hidden.shape[-1:], _wide(norm_weight), eps).to(a.dtype)]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@matmul_all_reduce.register_fake
def _(a: Tensor, weight: Tensor, bias: Any, residual: Any, norm_weight: Tensor | None, *rest: Any) -> list[Tensor]:
    return [a.new_empty(*a.shape[:-1], weight.shape[0]) for _ in range(1 if norm_weight is None else 2)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    a, weight, _, _, norm_weight, ctx.eps = inputs[:6]
    ctx.save_for_backward(a, weight, norm_weight, None if norm_weight is None else output[0])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise BadInput("matmul_all_reduce has no second derivative. Leave out create_graph=True.")
    (a, weight, norm_weight, hidden), wanted = ctx.saved_tensors, ctx.needs_input_grad
    grad, grad_norm_weight = grads[0], None
    if norm_weight is not None:
        scales = torch.rsqrt(_wide(hidden).square().mean(-1, keepdim=True) + ctx.eps)
        unit, weighted = hidden * scales, _wide(grads[1]) * norm_weight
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


matmul_all_reduce.register_autograd(_backward, setup_context=_save)
matmul_all_reduce.register_effect(EffectType.ORDERED)
library._FLOPS_BY_SHAPES[matmul_all_reduce] = library._FLOPS_BY_SHAPES[library.matmul_reduce_scatter]
library.count_flops(matmul_all_reduce, like=matmul_all_reduce)
