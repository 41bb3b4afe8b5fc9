"""The operators in `torch.library`, with what tracing and FLOP counting need to know of them.

Exported programs and `torch.compile`'s cache store these operators' names, signatures and options' numbers, so
those of a release must stay, the private operators' too.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._library.effects import EffectType
from torch.utils.flop_counter import register_flop_formula

from agg.api.operands import flat, why_unreadable, widened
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
def decode(*code: int) -> KernelOptions:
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
    return by_handle(handle).gather_matmul(a_shard, weight, decode(*options), scale_a, scale_weight)


@torch.library.custom_op("agg::matmul_reduce_scatter", mutates_args=())
def matmul_reduce_scatter(a: Tensor, weight: Tensor, handle: int, world: int, options: list[int]) -> Tensor:
    return by_handle(handle).matmul_scatter(a, weight, decode(*options))


@torch.library.custom_op("agg::times_gathered", mutates_args=())
def times_gathered(left: Tensor, shard: Tensor, handle: int, world: int) -> Tensor:
    """leftᵀ · all_gather(shard)."""
    opened = by_handle(handle)
    return opened.turns.alone(lambda: left.flatten(0, -2).T @ opened.gather(shard))


@torch.library.custom_op("agg::scatter_gradients", mutates_args=())
def scatter_gradients(grad: Tensor, a: Tensor, weight: Tensor, handle: int) -> tuple[Tensor, Tensor]:
    """One gather serves both: the weight's gradient reads the rows that the input's left in the workspace."""
    opened = by_handle(handle)
    return opened.turns.alone(
        lambda: (opened.gather_matmul(grad, weight.T, decode()), opened.gathered(grad).T @ a.flatten(0, -2))
    )


@torch.library.custom_op("agg::all_gather_matmuls", mutates_args=())
def all_gather_matmuls(
    a_shard: Tensor,
    weights: list[Tensor],
    handle: int,
    world: int,
    options: list[int],
    keep: bool,
    scale_a: Tensor | None,
    scale_weight: Tensor | None,
) -> list[Tensor]:
    """A product for each weight and, with `keep`, the gathered A."""
    return by_handle(handle).gather_matmuls(a_shard, weights, decode(*options), keep, scale_a, scale_weight)


@torch.library.custom_op("agg::all_gather_matmuls_and_columns", mutates_args=())
def all_gather_matmuls_and_columns(
    a_shard: Tensor, weights: list[Tensor], handle: int, world: int, options: list[int]
) -> list[Tensor]:
    """A product for each weight, and this rank's shard of the gathered Aᵀ, which is as large as `a_shard`."""
    return by_handle(handle).gather_matmuls_and_columns(a_shard, weights, decode(*options))


@torch.library.custom_op("agg::times_gathered_columns", mutates_args=())
def times_gathered_columns(left: Tensor, columns: Tensor, handle: int, world: int) -> Tensor:
    """leftᵀ · all_gather(columns)ᵀ, in one launch."""
    return by_handle(handle).times_gathered_columns(left, columns)


@torch.library.custom_op("agg::scaled_matmul_reduce_scatter", mutates_args=())
def scaled_matmul_reduce_scatter(
    a: Tensor, weight: Tensor, handle: int, world: int, options: list[int], scale_a: Tensor, scale_weight: Tensor
) -> Tensor:
    return by_handle(handle).matmul_scatter(a, weight, decode(*options), scale_a, scale_weight)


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
        return by_handle(handle).matmul_all_reduce(a, weight, decode(*options), bias, residual, norm_weight, eps)
    opened, partial = _warned(handle, unfused), F.linear(a, weight)
    # In two steps, which gives every rank the same bits whatever the group's back end.
    padded = F.pad(flat(partial), (0, 0, 0, -len(flat(partial)) % opened.fabric.world))
    summed = opened.unfused.gather(opened.unfused.scatter(padded))[: len(flat(partial))].view(partial.shape)
    hidden = sum((one for one in (bias, residual) if one is not None), widened(summed)).to(a.dtype, copy=True)
    if norm_weight is None:
        return [hidden]
    return [hidden, F.rms_norm(widened(hidden), hidden.shape[-1:], widened(norm_weight), eps).to(a.dtype)]


@torch.library.custom_op("agg::unfused_gather", mutates_args=())
def unfused_gather(shard: Tensor, handle: int, world: int, reason: str) -> Tensor:
    """The warning is given here, where compiled and exported programs give it too."""
    return _warned(handle, reason).unfused.gather(shard)


@torch.library.custom_op("agg::unfused_scatter", mutates_args=())
def unfused_scatter(partial_sums: Tensor, handle: int, world: int, reason: str) -> Tensor:
    return _warned(handle, reason).unfused.scatter(partial_sums)


def _warned(handle: int, reason: str) -> Any:
    opened = by_handle(handle)
    if reason:
        opened.warn_once(f"{reason}, so such calls run unfused, with no overlap. strict=True refuses them.")
    return opened


@torch.library.custom_op("agg::require_readable", mutates_args=())
def require_readable(weight: Tensor, handle: int) -> None:
    """An operator, because a compiled program learns a weight's address only as it runs."""
    if reason := why_unreadable(weight):
        by_handle(handle).turns.count_refusal()
        raise BadInput(f"{reason}, and strict=True allows no copy. Store it contiguous and aligned.")


def _product_dtype(a: Tensor) -> torch.dtype:
    return torch.bfloat16 if a.dtype.itemsize == 1 else a.dtype


@all_gather_matmul.register_fake
def _gathered_product(a_shard: Tensor, weight: Tensor, handle: int, world: int, *rest: Any) -> Tensor:
    shape = world * a_shard.shape[0], *a_shard.shape[1:-1], weight.shape[0]
    return a_shard.new_empty(shape, dtype=_product_dtype(a_shard))


@matmul_reduce_scatter.register_fake
@scaled_matmul_reduce_scatter.register_fake
def _(a: Tensor, weight: Tensor, handle: int, world: int, *rest: Any) -> Tensor:
    return a.new_empty(a.shape[0] // world, *a.shape[1:-1], weight.shape[0], dtype=_product_dtype(a))


@matmul_all_reduce.register_fake
def _(a: Tensor, weight: Tensor, bias: Any, residual: Any, norm_weight: Tensor | None, *rest: Any) -> list[Tensor]:
    return [a.new_empty(*a.shape[:-1], weight.shape[0]) for _ in range(1 if norm_weight is None else 2)]


@times_gathered.register_fake
def _(left: Tensor, shard: Tensor, handle: int, world: int) -> Tensor:
    return left.new_empty(left.shape[-1], shard.shape[-1])


@scatter_gradients.register_fake
def _(grad: Tensor, a: Tensor, weight: Tensor, handle: int) -> tuple[Tensor, Tensor]:
    return a.new_empty(a.shape), weight.new_empty(weight.shape)


@all_gather_matmuls.register_fake
def _(
    a_shard: Tensor, weights: list[Tensor], handle: int, world: int, options: list[int], keep: bool, *scales: Any
) -> list[Tensor]:
    products = [_gathered_product(a_shard, weight, handle, world) for weight in weights]
    return [*products, _gathered(a_shard, handle, world, "")] if keep else products


@all_gather_matmuls_and_columns.register_fake
def _(a_shard: Tensor, weights: list[Tensor], handle: int, world: int, options: list[int]) -> list[Tensor]:
    columns = a_shard.new_empty(a_shard.shape[-1] // world, world * math.prod(a_shard.shape[:-1]))
    return [*(_gathered_product(a_shard, weight, handle, world) for weight in weights), columns]


@times_gathered_columns.register_fake
def _(left: Tensor, columns: Tensor, handle: int, world: int) -> Tensor:
    return columns.new_empty(left.shape[1], world * columns.shape[0])


@unfused_gather.register_fake
def _gathered(shard: Tensor, handle: int, world: int, reason: str) -> Tensor:
    return shard.new_empty(world * shard.shape[0], *shard.shape[1:])


@unfused_scatter.register_fake
def _(partial_sums: Tensor, handle: int, world: int, reason: str) -> Tensor:
    return partial_sums.new_empty(partial_sums.shape[0] // world, *partial_sums.shape[1:])


require_readable.register_fake(lambda weight, handle: None)


def _flops(a: Sequence[int], n: int) -> int:
    return 2 * math.prod(a) * n


def _flops_of_several(a: Sequence[int], weights: Any, handle: int, world: int, *_: Any, **__: Any) -> int:
    return world * _flops(a, sum(weight[0] for weight in weights))


_FLOPS_BY_SHAPES: dict[Any, Any] = {
    all_gather_matmul: lambda a, weight, handle, world, *_, **__: world * _flops(a, weight[0]),
    all_gather_matmuls: _flops_of_several,
    all_gather_matmuls_and_columns: _flops_of_several,
    times_gathered_columns: lambda left, columns, handle, world, **_: world * _flops(columns, left[1]),
    matmul_reduce_scatter: lambda a, weight, *_, **__: _flops(a, weight[0]),
    scaled_matmul_reduce_scatter: lambda a, weight, *_, **__: _flops(a, weight[0]),
    matmul_all_reduce: lambda a, weight, *_, **__: _flops(a, weight[0]),
    times_gathered: lambda left, shard, *_, **__: _flops(left, shard[-1]),
    scatter_gradients: lambda grad, a, weight, *_, **__: 2 * _flops(a, weight[0]),
}
FORWARD_OPERATORS: tuple[Any, ...] = (
    all_gather_matmul,
    all_gather_matmuls,
    all_gather_matmuls_and_columns,
    matmul_reduce_scatter,
    scaled_matmul_reduce_scatter,
    matmul_all_reduce,
    unfused_gather,
    unfused_scatter,
)


def count_flops(operator: Any, like: Any) -> None:
    if formula := _FLOPS_BY_SHAPES.get(like):
        register_flop_formula(operator._opoverload.overloadpacket)(formula)


for _operator in (*FORWARD_OPERATORS, times_gathered, times_gathered_columns, scatter_gradients, require_readable):
    count_flops(_operator, like=_operator)
    # Every rank must make every call, in one order, whether or not it uses the result.
    _operator.register_effect(EffectType.ORDERED)
