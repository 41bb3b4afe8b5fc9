"""`agg.moe`, and the refusal of arguments that it cannot take."""

import math

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from agg.api.arguments import Caller, check_types, make_caller
from agg.api.checkpointed import is_tracing_checkpoint
from agg.api.experts import custom_op
from agg.api.library import encode
from agg.api.operands import is_unobserved
from agg.api.own_workspace import Workspace
from agg.api.products import autocast
from agg.api.workspace import by_handle
from agg.config.options import KernelOptions

_ID_DTYPES = (torch.int64, torch.int32)


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    workspace: Workspace,
    *,
    options: KernelOptions | None = None,
) -> Tensor:
    """For each token, its chosen experts' `down(silu(gate(x)) * up(x))`, summed by their weights. Collective.

    `x` is (..., hidden), and ranks may differ in their numbers of tokens. `expert_ids` and `expert_weights` are
    (..., top_k), and an id of -1 is no expert. Rank r holds the rth part of the experts: `gate_up` is
    (experts / world, 2 * width, hidden), with the gate's rows first, and `down` (experts / world, hidden, width).

    `options` are those of its first launch, the dispatch. The combine takes the defaults of the same back end.

    It has no gradient. Any other id out of range makes its token NaN, and is raised by a later call or by
    `workspace.check()`.
    """
    caller = make_caller(workspace, options, True)
    named = {"x": x, "expert_ids": expert_ids, "expert_weights": expert_weights, "gate_up": gate_up, "down": down}
    for name, given in named.items():
        if not isinstance(given, Tensor) or isinstance(given, DTensor):
            caller.refuse(f"{name} is a {type(given).__name__}. Pass a Tensor with this rank's own part.")
        if given.device != workspace.device:
            caller.refuse(f"{name} is on {given.device}. Move it to {workspace.device}, where the workspace is.")
    check_types(caller, "x", x, [expert_weights, gate_up, down])
    x, gate_up, down = autocast(x), autocast(gate_up), autocast(down)
    _check_routing(caller, x, expert_ids, expert_weights)
    _check_experts(caller, workspace, x, gate_up, down)
    operands = x, expert_ids, expert_weights.float(), gate_up, down
    if is_unobserved(*operands):
        return by_handle(workspace._handle).moe(caller.options, *operands)
    if is_tracing_checkpoint() and torch.is_grad_enabled():
        # PyTorch cannot recompute an operator with an effect. One without, it would skip on a rank with no tokens.
        torch._dynamo.graph_break(
            msg="A checkpoint around agg.moe cannot be compiled. Leave out fullgraph=True, or call moe outside it."
        )
    return custom_op.moe(*operands, workspace._handle, encode(caller.options, workspace._arch))


def _check_routing(caller: Caller, x: Tensor, ids: Tensor, weights: Tensor) -> None:
    # For traced sizes: `numel` would fix them, and `in` would tell a symbol from its value.
    tokens = (math.prod(x.shape[:-1]),) if ids.dim() == 2 else tuple(x.shape[:-1])
    if tuple(ids.shape[:-1]) != tokens:
        caller.refuse(
            f"expert_ids has shape {tuple(ids.shape)}, and x {tuple(x.shape)}. Give a row of ids for each token."
        )
    if ids.dtype not in _ID_DTYPES:
        caller.refuse(f"expert_ids is {ids.dtype}. Use torch.int64 or torch.int32.")
    if weights.shape != ids.shape or not weights.is_floating_point():
        caller.refuse(
            f"expert_weights is {weights.dtype} of shape {tuple(weights.shape)}. "
            f"Give a float for each id, in shape {tuple(ids.shape)}."
        )


def _check_experts(caller: Caller, workspace: Workspace, x: Tensor, gate_up: Tensor, down: Tensor) -> None:
    if workspace.dtype.itemsize == 1:
        caller.refuse(f"The workspace is for {workspace.dtype}, which moe does not take. Use bfloat16 or float16.")
    for name, given in (("x", x), ("gate_up", gate_up), ("down", down)):
        if given.dtype != workspace.dtype:
            caller.refuse(f"{name} is {given.dtype}. Cast it to {workspace.dtype}, which the workspace is for.")
    hidden = x.shape[-1]
    if down.dim() != 3 or down.shape[1] != hidden or gate_up.shape != (down.shape[0], 2 * down.shape[2], hidden):
        caller.refuse(
            f"gate_up has shape {tuple(gate_up.shape)}, and down {tuple(down.shape)}. For this rank's E experts "
            f"use (E, 2 * width, {hidden}) and (E, {hidden}, width)."
        )
    if down.shape[2] == 0 or down.shape[2] % 8:
        caller.refuse(f"The experts are {down.shape[2]} wide. Pad them with zeros to a multiple of 8.")
