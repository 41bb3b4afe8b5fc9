"""Sequence and tensor parallelism for the Llama-like models of `transformers`, which is itself never imported.

Between blocks a rank holds an equal part of all the batch's tokens, as the rows of a matrix, with zeros after the
last token. So nothing is transposed, and a batch of single tokens divides among the ranks as a long sequence does.
"""

import warnings
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

from agg.api.arguments import Caller, make_caller
from agg.api.checkpointed import call_operator
from agg.api.dtensors import local_part, local_replica
from agg.api.models.styles import (
    ColwiseParallel,
    Projections,
    RowwiseParallel,
    check_has_no_hooks,
    check_is_linear,
    distributed,
    project,
)
from agg.api.models.whole_sequence import shard_blocks
from agg.api.workspace import group_of, workspace_of
from agg.errors import BadInput

Model = TypeVar("Model", bound=nn.Module)
Call = tuple[tuple[Any, ...], dict[str, Any]]

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
# The keyword under which the batch's size and length reach each block's attention.
_TOKENS = "agg_tokens"


def parallelize(model: Model, mesh: DeviceMesh, sequence_parallel: bool = True) -> Model:
    """Shards `model` in place, from the weights of the mesh's first rank, and returns it. Collective.

    It then takes the same inputs on every rank, and gives each the whole result.
    """
    base = _checked_base(model, group_of(mesh).size(), sequence_parallel)
    if model is base:
        _warn_of_a_tied_head(model)
    caller = make_caller(workspace_of(mesh.get_group(), mesh.device_type), None, strict=False)
    _shard_ends(model, base, mesh, caller)
    if not sequence_parallel:
        shard_blocks(base, mesh, caller, partial(_whole, caller=caller, dim=1))
        return model
    for block in base.layers:
        attention, mlp = block.self_attn, block.mlp
        for parent, names in ((attention, _ATTENTION), (mlp, _MLP)):
            parallelize_module(parent, mesh, {name: ColwiseParallel() for name in names})
        for linear in (attention.o_proj, mlp.down_proj):
            parallelize_module(linear, mesh, RowwiseParallel(output_layouts=Shard(0)))
        for norm in _norms_of(block):
            _replicate(norm, mesh, _norm_of_own_part)
        attention.register_forward_pre_hook(_before_attention, with_kwargs=True)
        attention.o_proj.register_forward_pre_hook(_before_o_proj)
        mlp.register_forward_pre_hook(_before_mlp)
    _replicate(base.norm, mesh, _last_norm)
    base.norm.caller = caller
    base.register_forward_pre_hook(_before_model, with_kwargs=True)
    base.layers[0].register_forward_pre_hook(partial(_before_blocks, mesh))
    base.register_forward_hook(_after_model, with_kwargs=True)
    return model


def _checked_base(model: Any, world: int, sequence_parallel: bool) -> Any:
    """The model without its head. All that can be refused is, before anything changes."""
    family = getattr(getattr(model, "config", None), "model_type", None)
    base: Any = getattr(model, "base_model", None)
    if family not in _FAMILIES or not hasattr(base, "layers"):
        raise BadInput(
            f"agg.parallelize knows the {', '.join(_FAMILIES)} models of transformers, and not "
            f"{type(model).__name__}. Use agg.ColwiseParallel and agg.RowwiseParallel with parallelize_module."
        )
    heads = model.config.num_attention_heads, model.config.num_key_value_heads
    if any(count % world for count in heads):
        fitting = [size for size in range(1, heads[1] + 1) if not any(count % size for count in heads)]
        raise BadInput(
            f"{heads[0]} heads and {heads[1]} key-value heads do not divide among {world} ranks. "
            f"Use a mesh of {', '.join(map(str, fitting))} ranks."
        )
    linears, others = _heads_of(model, base), [base.embed_tokens, base.norm]
    for block in base.layers:
        linears += [getattr(block.self_attn, name) for name in (*_ATTENTION, "o_proj")]
        linears += [getattr(block.mlp, name) for name in (*_MLP, "down_proj")]
        others += _norms_of(block)
    for linear in linears:
        check_is_linear(linear)
    for other in others:
        check_has_no_hooks(other)
    _check_forwards(model, others if sequence_parallel else [*others, *base.layers])
    _check_parameters(model, [*linears, *others], base.embed_tokens.weight)
    return base


def _warn_of_a_tied_head(base: Any) -> None:
    if base.config.tie_word_embeddings and base.embed_tokens.weight.requires_grad:
        warnings.warn(
            f"agg: {type(base).__name__} has tie_word_embeddings set, but a head outside it would keep the old "
            "embedding and train apart from the new one. If so, parallelize the model with that head.",
            stacklevel=3,
        )


def _check_forwards(model: nn.Module, replaced: list[nn.Module]) -> None:
    """These modules get a `forward` of agg's, which would drop whatever a subclass or a patch does."""
    for name, module in model.named_modules():
        kind = type(module)
        is_stock = kind is nn.Embedding or kind.__module__.startswith("transformers.models.")
        if module in replaced and ("forward" in vars(module) or not is_stock):
            raise BadInput(
                f"{name}, a {kind.__name__}, has a forward of its own, which agg.parallelize would drop. "
                "Wrap it afterwards, keep the module of transformers, or use agg's styles with parallelize_module."
            )


def _check_parameters(model: nn.Module, placed: list[nn.Module], embedding: Tensor) -> None:
    known = {id(parameter) for module in placed for parameter in module.parameters(recurse=False)}
    first_names: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) not in known:
            raise BadInput(
                f"agg.parallelize cannot place {name}. Call it before torch.compile or any other wrapper, "
                "or use agg's styles with parallelize_module."
            )
        if (first := first_names.setdefault(id(parameter), name)) != name and parameter is not embedding:
            raise BadInput(f"{name} is tied to {first}, and only the embedding can stay tied. Give it a copy.")


def _heads_of(model: nn.Module, base: nn.Module) -> list[Any]:
    return [] if model is base else [child for child in model.children() if isinstance(child, nn.Linear)]


def _norms_of(block: Any) -> list[nn.Module]:
    per_head = [getattr(block.self_attn, name) for name in ("q_norm", "k_norm") if hasattr(block.self_attn, name)]
    return [block.input_layernorm, block.post_attention_layernorm, *per_head]


def _shard_ends(model: nn.Module, base: Any, mesh: DeviceMesh, caller: Caller) -> None:
    """The embedding and the head, by vocabulary. Their collectives are the process group's."""
    embedding, heads = base.embed_tokens, _heads_of(model, base)
    tied = [head for head in heads if head.weight is embedding.weight]
    embedding.weight, embedding.forward = (
        distributed(embedding.weight, mesh, Shard(0)),
        MethodType(_embed, embedding),
    )
    for head in heads:
        head.forward, head.caller = MethodType(_whole_head, head), caller
        for name, parameter in list(head.named_parameters()):
            setattr(head, name, distributed(parameter, mesh, Shard(0)))
    for head in tied:
        head.weight = embedding.weight


def _embed(embedding: Any, ids: Tensor) -> Tensor:
    """PyTorch's style would hold the whole gradient on every rank, and embed an id that no rank has as zeros."""
    mesh, rows, total = (
        embedding.weight.device_mesh,
        local_part(embedding.weight, Shard(0)),
        embedding.num_embeddings,
    )
    start = mesh.get_local_rank() * -(-total // mesh.size())
    elsewhere = (ids >= 0) & (ids < total) & ((ids < start) | (ids >= start + len(rows)))
    padding = embedding.padding_idx
    own_padding = padding - start if padding is not None and 0 <= padding - start < len(rows) else None
    if not len(rows):  # a small vocabulary leaves the last ranks none
        rows = F.pad(rows, (0, 0, 0, 1))
    found = F.embedding((ids - start).masked_fill(elsewhere, 0), rows, own_padding).masked_fill(
        elsewhere[..., None], 0
    )
    return _no_view(DTensor.from_local(found, mesh, [Partial()]).full_tensor())


def _whole_head(head: Any, x: Tensor) -> Tensor:
    """On local tensors, since a DTensor's `linear` does not compile for a batch of any size."""
    mesh, bias = head.weight.device_mesh, None if head.bias is None else local_part(head.bias, Shard(0))
    part = F.linear(_used_in_parts(x, mesh), local_part(head.weight, Shard(0)), bias)
    missing = -(-head.out_features // mesh.size()) - part.shape[-1]
    whole = _whole(F.pad(part, (0, missing)) if missing else part, head.caller, x.dim() - 1)
    return _no_view(whole[..., : head.out_features].contiguous())


def _replicate(norm: Any, mesh: DeviceMesh, forward: Any) -> None:
    norm.weight, norm.forward = distributed(norm.weight, mesh, Replicate()), MethodType(forward, norm)


def _normed(x: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=epsilon).to(x.dtype)


def _norm_of_own_part(norm: Any, x: Tensor) -> Tensor:
    return local_replica(norm.weight) * _normed(x, norm.variance_epsilon)


def _last_norm(norm: Any, x: Tensor) -> Tensor:
    return _whole(_norm_of_own_part(norm, x), norm.caller, 0)


class _Stacked(torch.autograd.Function):
    """All ranks' equal parts. Each rank then does the same with them, and so has its part's whole gradient.

    A DTensor's `full_tensor` would do, but it crashes in gloo on a GPU's tensors.
    """

    @staticmethod
    def forward(ctx: Any, part: Tensor, handle: int, world: int, rank: int) -> Tensor:
        ctx.rank = rank
        return call_operator("unfused_gather", part[None], handle, world, "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():  # PyTorch does not differentiate the sums of a DTensor's gradients again
            raise BadInput("A parallelized model has no second derivative. Leave out create_graph=True.")
        return grad[ctx.rank], None, None, None


def _whole(part: Tensor, caller: Caller, dim: int) -> Tensor:
    workspace = caller.workspace
    stacked = _Stacked.apply(part, workspace._handle, workspace.world_size, workspace.rank)
    return stacked.movedim(0, dim).flatten(dim, dim + 1)


def _used_in_parts(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """`x` is the same on every rank. Their gradients of it are added up."""
    return local_replica(DTensor.from_local(x, mesh, [Replicate()]))


def _as_rows(x: Tensor, world: int) -> Tensor:
    rows = x.flatten(0, 1)
    missing = -rows.shape[0] % world
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows


def _as_batch(rows: Tensor, tokens: tuple[int, int]) -> Tensor:
    count = tokens[0] * tokens[1]
    return (rows if rows.shape[0] == count else rows[:count]).unflatten(0, tokens)


def _before_model(base: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args[4:5])
    tokens = [(one.shape[0], one.shape[1]) for one in given if isinstance(one, Tensor)]
    return args, {**kwargs, _TOKENS: tokens[0]} if tokens else kwargs


def _before_blocks(mesh: DeviceMesh, block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    rows = _used_in_parts(_as_rows(args[0], mesh.size()), mesh)
    return rows.unflatten(0, (mesh.size(), -1))[mesh.get_local_rank()], *args[1:]


def _before_attention(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    if _TOKENS not in kwargs:
        raise BadInput("A block of a parallelized model was called alone. Call the model.")
    layers, x = [getattr(attention, name) for name in _ATTENTION], kwargs["hidden_states"]
    results = [_as_batch(rows, kwargs[_TOKENS]) for rows in _project_equal_parts(layers, x)]
    others = {name: value for name, value in kwargs.items() if name != _TOKENS}
    return args, {**others, "hidden_states": Projections(layers, results, x)}


def _before_o_proj(linear: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (_as_rows(args[0], linear.workspace.world_size),)


def _before_mlp(mlp: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    layers = [getattr(mlp, name) for name in _MLP]
    return (Projections(layers, _project_equal_parts(layers, args[0]), args[0]),)


def _project_equal_parts(layers: list[Any], x: Tensor) -> list[Tensor]:
    return project(layers, x, layers[0].workspace.world_size * x.shape[0])


def _after_model(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """The last hidden state is whole already. The blocks' are this rank's rows, and the attentions its heads."""
    tokens, last = kwargs[_TOKENS], output[0]

    def restored(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(restored(one) for one in value)
        if not isinstance(value, Tensor):
            return value
        if value.dim() == 4:
            return _whole(value, base.norm.caller, 1)
        return _as_batch(value if value is last else _whole(value, base.norm.caller, 0), tokens)

    if isinstance(output, tuple):
        return restored(output)
    return type(output)(**{name: restored(value) for name, value in output.items()})


def _no_view(result: Tensor) -> Tensor:
    """Users may change a result in place, which autograd and FSDP forbid on a view that a collective gives."""
    return (
        result if torch.compiler.is_compiling() else torch.ops.aten._unsafe_view(result.contiguous(), result.shape)
    )
