"""A layer of experts on a workspace's buffers."""

from collections.abc import Callable

import torch
from torch import Tensor

from agg.api.operands import as_rows, flat, fresh
from agg.api.runtime.turns import MOE, Prepared, Turns
from agg.comm.bootstrap import GivenUp
from agg.config.options import KernelOptions
from agg.ops.experts.operands import Tokens, too_many
from agg.ops.moe.launch import prepare_moe
from agg.ops.workspace import Workspace


def run_layer(
    turns: Turns, buffers: Workspace, warn: Callable[[str], None], options: KernelOptions, *operands: Tensor
) -> Tensor:
    """A rank with too many tokens takes part without them before it raises, so that its peers can go on."""
    x, expert_ids, expert_weights, gate_up, down = operands
    refusal = too_many(x.shape[:-1].numel(), buffers)

    def readable(name: str, weight: Tensor) -> Tensor:
        if weight.is_contiguous() and not weight.data_ptr() % 16:
            return weight
        warn(f"{name} is a transposed, sliced or unaligned view, so every call copies it. Store it contiguous.")
        return weight.clone(memory_format=torch.contiguous_format)

    def prepare() -> Prepared:
        tokens = Tokens(*(as_rows(flat(one)[:0] if refusal else one) for one in (x, expert_ids, expert_weights)))
        weights = readable("gate_up", gate_up), readable("down", down)
        out = fresh(tuple(tokens.x.shape if refusal else x.shape), x.dtype, x.is_cuda)
        try:
            launch = prepare_moe(tokens, *weights, flat(out), buffers, options)
        except GivenUp as reason:
            raise torch.OutOfMemoryError(f"{reason} Experts need top_k rows per token. Lower max_rows.") from None
        return launch, out, (down.shape, expert_ids.shape[-1]), (tokens, weights)

    out: Tensor = turns.take(MOE, x.shape, prepare)
    if refusal:
        raise refusal
    buffers.raise_reports()
    return out
