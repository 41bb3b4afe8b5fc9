"""`torch.ops.agg.moe`. Exported programs store its name and signature."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.utils.flop_counter import register_flop_formula

from agg.api.library import decode
from agg.api.workspace import by_handle
from agg.errors import BadInput


@torch.library.custom_op("agg::moe", mutates_args=())
def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    handle: int,
    options: list[int] | None = None,
) -> Tensor:
    return by_handle(handle).moe(decode(*options or ()), x, expert_ids, expert_weights, gate_up, down)


@torch.library.custom_op("agg::refuse_moe_gradient", mutates_args=())
def _refuse_gradient(grad: Tensor, shape: list[int]) -> Tensor:
    """An operator, because torch.compile traces the way back even for a program that never takes it."""
    raise BadInput(
        "agg.moe is forward only, and has no gradient. Call it under torch.no_grad(), or detach its result."
    )


def _save_shapes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shapes = [list(one.shape) for one in inputs[:-2]]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.shapes, ctx.needs_input_grad, strict=False)
    return *(_refuse_gradient(grad, shape) if wanted else None for shape, wanted in pairs), None, None


@register_flop_formula(torch.ops.agg.moe)
def _flops(x: Any, ids: Any, weights: Any, gate_up: Any, down: Any, *rest: Any, **named: Any) -> int:
    """Those that this rank's tokens cause on all ranks, if no id is -1."""
    return 2 * 3 * math.prod(ids) * math.prod(down[1:])


moe.register_fake(lambda x, *rest: x.new_empty(x.shape))
_refuse_gradient.register_fake(lambda grad, shape: grad.new_empty(shape))
moe.register_autograd(_backward, setup_context=_save_shapes)
moe.register_effect(EffectType.ORDERED)
