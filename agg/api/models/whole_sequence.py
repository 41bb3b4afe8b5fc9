"""A Llama-like model's blocks without sequence parallelism: every rank has all the tokens between them."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from agg.api.arguments import Caller
from agg.api.dtensors import local_part, local_replica, why_uneven
from agg.api.models.styles import ColwiseLinear, RowwiseLinear, distributed
from agg.api.products import all_reduce_product, autocast

Gather = Callable[[Tensor], Tensor]


def shard_blocks(base: Any, mesh: DeviceMesh, caller: Caller, all_heads: Gather) -> None:
    """`base` is the model without its head. `all_heads` joins the ranks' attentions."""
    whole = {"weight": Replicate()}
    for block in base.layers:
        attention, mlp = block.self_attn, block.mlp
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj, mlp.gate_proj, mlp.up_proj):
            _convert(linear, mesh, ColwiseLinear.placements, _own_features)
        for linear in (attention.o_proj, mlp.down_proj):
            _convert(linear, mesh, RowwiseLinear.placements, _summed)
            linear.caller = caller
        for norm in (block.input_layernorm, block.post_attention_layernorm):
            _convert(norm, mesh, whole, _norm_before_projections)
        for name in ("q_norm", "k_norm"):
            if hasattr(attention, name):
                _convert(getattr(attention, name), mesh, whole, _norm_of_own_heads)
    _convert(base.norm, mesh, whole, _norm)
    base.register_forward_hook(partial(_with_all_heads, all_heads))


def _convert(module: nn.Module, mesh: DeviceMesh, placements: Mapping[str, Placement], forward: Any) -> None:
    for name, parameter in list(module.named_parameters()):
        setattr(module, name, distributed(parameter, mesh, placements[name]))
    module.forward = MethodType(forward, module)


def _own_features(linear: Any, x: Tensor) -> Tensor:
    bias = None if linear.bias is None else local_part(linear.bias, Shard(0))
    return F.linear(x, local_part(linear.weight, Shard(0)), bias)


def _summed(linear: Any, x: Tensor) -> Tensor:
    weight, caller = autocast(local_part(linear.weight, Shard(1))), linear.caller
    bias = None if linear.bias is None else local_part(linear.bias, Replicate())
    obstacle = why_uneven([linear.weight], 1, caller.workspace.world_size)
    return all_reduce_product(caller, autocast(x), weight, [bias, None, None], 0.0, obstacle)[0][0]


def _unit(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=norm.variance_epsilon).to(x.dtype)


def _norm(norm: Any, x: Tensor) -> Tensor:
    return local_part(norm.weight, Replicate()) * _unit(norm, x)


def _norm_of_own_heads(norm: Any, x: Tensor) -> Tensor:
    return local_replica(norm.weight) * _unit(norm, x)


def _norm_before_projections(norm: Any, x: Tensor) -> Tensor:
    """Each rank's projections give a part of the result's gradient, which the process group adds up."""
    normed = _norm(norm, x)
    if not (normed.requires_grad and torch.is_grad_enabled()):
        return normed
    return local_replica(DTensor.from_local(normed, norm.weight.device_mesh, [Replicate()]))


def _with_all_heads(all_heads: Gather, base: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    """Of the model's results, only the attentions have four dimensions and are divided."""
    if isinstance(output, tuple):
        return tuple(_with_all_heads(all_heads, base, args, one) for one in output)
    if isinstance(output, dict):
        return type(output)(**{name: _with_all_heads(all_heads, base, args, one) for name, one in output.items()})
    if isinstance(output, Tensor) and output.dim() == 4:
        return all_heads(output)
    return output
