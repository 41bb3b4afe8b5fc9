"""The operators in `torch.library`, for autograd and `torch.compile`. Each is the other's backward.

Exported programs and `torch.compile`'s cache store these operators' names, signatures and options' numbers, so
those of a release must stay, the private operators' too.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from agg.api.workspace import by_handle
from agg.config.option_values import AUTO, OPTION_NAMES, decode_option, encode_option
from agg.config.options import KernelOptions
from agg.config.targets import ByTarget
from agg.errors import BadInput


def encode(options: KernelOptions, arch: int) -> list[int]:
    """Pairs of an option's number and its value."""
    code: list[int] = []
    for name in OPTION_NAMES:
        value = getattr(options, name)
        if isinstance(value, ByTarget):
            value = value.pick(arch, name)
        if value != AUTO:
            code += encode_option(name, value)
    return code


@functools.lru_cache(maxsize=1024)
def _decode(*code: int) -> KernelOptions:
    values: dict[str, Any] = dict(decode_option(*pair) for pair in zip(code[::2], code[1::2], strict=True))
    return KernelOptions(**values)


@torch.library.custom_op("agg::all_gather_matmul", mutates_args=())
def all_gather_matmul(
    a_shard: Tensor,
    weight: Tensor,
    handle: int,
    world: int,
    options: list[int],
    scale_a: Tensor | None = None,
    scale_weight: Tensor | None = None,
) -> Tensor:
    return by_handle(handle).gather_matmul(a_shard, weight, _decode(*options), scale_a, scale_weight)


@torch.library.custom_op("agg::matmul_reduce_scatter", mutates_args=())
def matmul_reduce_scatter(a: Tensor, weight: Tensor, handle: int, world: int, options: list[int]) -> Tensor:
    return by_handle(handle).matmul_scatter(a, weight, _decode(*options))


@torch.library.custom_op("agg::times_gathered", mutates_args=())
def _times_gathered(left: Tensor, shard: Tensor, handle: int, world: int) -> Tensor:
    """leftᵀ · all_gather(shard)."""
    return left.flatten(0, -2).T @ by_handle(handle).gather(shard)


@torch.library.custom_op("agg::scatter_gradients", mutates_args=())
def _scatter_gradients(grad: Tensor, a: Tensor, weight: Tensor, handle: int) -> tuple[Tensor, Tensor]:
    """One gather serves both: the weight's gradient reads the rows that the input's left in the workspace."""
    opened = by_handle(handle)
    grad_a = opened.gather_matmul(grad, weight.T, _decode())
    return grad_a, opened.gathered(grad).T @ a.flatten(0, -2)


@all_gather_matmul.register_fake
def _(a_shard: Tensor, weight: Tensor, handle: int, world: int, *rest: Any) -> Tensor:
    dtype = torch.bfloat16 if a_shard.dtype.itemsize == 1 else a_shard.dtype
    return a_shard.new_empty(world * a_shard.shape[0], *a_shard.shape[1:-1], weight.shape[0], dtype=dtype)


@matmul_reduce_scatter.register_fake
def _(a: Tensor, weight: Tensor, handle: int, world: int, options: list[int]) -> Tensor:
    return a.new_empty(a.shape[0] // world, *a.shape[1:-1], weight.shape[0])


@_times_gathered.register_fake
def _(left: Tensor, shard: Tensor, handle: int, world: int) -> Tensor:
    return left.new_empty(left.shape[-1], shard.shape[-1])


@_scatter_gradients.register_fake
def _(grad: Tensor, a: Tensor, weight: Tensor, handle: int) -> tuple[Tensor, Tensor]:
    return a.new_empty(a.shape), weight.new_empty(weight.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Only a shard of A is kept, and gathered again for the weight's gradient."""
    ctx.save_for_backward(*inputs[:2])
    ctx.peers = inputs[2:4]


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (a_shard, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
    if a_shard.dtype.itemsize == 1:
        raise BadInput("The FP8 operator has no backward pass. Call it under torch.no_grad().")
    grad_a = matmul_reduce_scatter(grad, weight.T, *ctx.peers, []) if wanted[0] else None
    grad_weight = _times_gathered(grad, a_shard, *ctx.peers) if wanted[1] else None
    return grad_a, grad_weight, *_no_gradients(wanted[2:])


def _scatter_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (a, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
    # Under `create_graph` grad mode is on, and each gradient must come from an operator with a backward of its own.
    if wanted[0] and wanted[1] and not torch.is_grad_enabled():
        grad_a, grad_weight = _scatter_gradients(grad, a, weight, ctx.peers[0])
    else:
        grad_a = all_gather_matmul(grad, weight.T, *ctx.peers, []) if wanted[0] else None
        grad_weight = _times_gathered(a, grad, *ctx.peers).T if wanted[1] else None
    return grad_a, grad_weight, *_no_gradients(wanted[2:])


def _times_gathered_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (left, shard), wanted, weight = ctx.saved_tensors, ctx.needs_input_grad, grad.contiguous()
    grad_left = all_gather_matmul(shard, weight, *ctx.peers, []) if wanted[0] else None
    grad_shard = matmul_reduce_scatter(left, weight.T, *ctx.peers, []) if wanted[1] else None
    return grad_left, grad_shard, None, None


def _no_gradients(wanted: tuple[Any, ...]) -> list[Any]:
    """torch takes an empty list of options for a list of tensors, and wants one back."""
    return [[] if isinstance(one, list) else None for one in wanted]


all_gather_matmul.register_autograd(_gather_backward, setup_context=_save)
matmul_reduce_scatter.register_autograd(_scatter_backward, setup_context=_save)
_times_gathered.register_autograd(_times_gathered_backward, setup_context=_save)
