"""A layer of experts in float32, one expert at a time, with none of the baselines' or the kernels' tables."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from agg.benchmark.measure.reference import reference_product


class Chosen(NamedTuple):
    """An expert's rows, in the order in which its rank has them."""

    tokens: torch.Tensor  # over all ranks
    choices: torch.Tensor  # which of the token's


def chosen_by(ids: torch.Tensor, expert: int, first_token: int) -> Chosen:
    """`first_token` is that of the expert's rank."""
    tokens, choices = (ids.roll(-first_token, 0) == expert).nonzero(as_tuple=True)
    return Chosen((tokens + first_token) % len(ids), choices)


def first_product(x: torch.Tensor, weight: torch.Tensor, gated: bool) -> torch.Tensor:
    product = reference_product(x, weight)
    if not gated:
        return product
    gate, up = product.chunk(2, dim=1)
    return F.silu(gate) * up


def weighted_sums(
    outputs: Iterable[tuple[Chosen, torch.Tensor]], expert_weights: torch.Tensor, hidden: int
) -> torch.Tensor:
    """For every token, the sum of its rows among these experts' outputs."""
    sums = expert_weights.new_zeros(len(expert_weights), hidden)
    for chosen, rows in outputs:
        sums.index_add_(0, chosen.tokens, rows * expert_weights[chosen.tokens, chosen.choices][:, None])
    return sums
