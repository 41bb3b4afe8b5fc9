"""The operands of the operators for experts, and their checks."""

from typing import NamedTuple

import torch

from agg.errors import BadInput
from agg.ops.experts.routing import Routing
from agg.ops.operands import check_matrix
from agg.ops.workspace import Workspace

_ID_DTYPES = (torch.int32, torch.int64)


class Tokens(NamedTuple):
    """A row of each per token."""

    x: torch.Tensor
    expert_ids: torch.Tensor
    expert_weights: torch.Tensor


class EmulatedPeers(NamedTuple):
    """Each tensor has a first dimension for the ranks, in which this rank's own part is not read."""

    tokens: Tokens
    returned: torch.Tensor  # what each sends back for each of this rank's tokens


def too_many(tokens: int, workspace: Workspace) -> BadInput | None:
    rank, world = workspace.fabric.rank, workspace.fabric.world
    if tokens <= workspace.max_rows // world:
        return None
    return BadInput(
        f"Rank {rank} has {tokens} tokens, and the workspace holds {workspace.max_rows // world} for each of "
        f"{world} ranks. Raise max_rows to {tokens * world}."
    )


def check_rows(name: str, rows: torch.Tensor, routing: Routing) -> None:
    """A row for each of this rank's tokens, of which there may be none."""
    if refusal := too_many(len(rows), routing.workspace):
        raise refusal
    if len(rows):
        check_matrix(name, rows, (len(rows), routing.hidden), routing.workspace)


def check_tokens(tokens: Tokens, routing: Routing) -> None:
    check_rows("x", tokens.x, routing)
    shape, device = (len(tokens.x), routing.experts.top_k), routing.fabric.device
    for name, dtypes in (("expert_ids", _ID_DTYPES), ("expert_weights", (torch.float32, routing.workspace.dtype))):
        given = getattr(tokens, name)
        if (given.shape, given.device) != (shape, device) or given.dtype not in dtypes:
            raise BadInput(
                f"{name} is {given.dtype} of shape {tuple(given.shape)} on {given.device}. "
                f"Use {dtypes[0]} or {dtypes[1]} of shape {shape} on {device}."
            )
        if not given.is_contiguous() or given.data_ptr() % 16:
            raise BadInput(f"{name} is a transposed, sliced or unaligned view. Pass a contiguous copy.")


def check_experts(name: str, weight: torch.Tensor, rows: int, columns: int, routing: Routing) -> None:
    shape = routing.own_experts, rows, columns
    if weight.shape != shape or not weight.is_contiguous():
        raise BadInput(
            f"{name} has shape {tuple(weight.shape)} and strides {weight.stride()}. Use a contiguous {shape}."
        )
    check_matrix(name, weight.flatten(0, 1), (shape[0] * rows, columns), routing.workspace)


def check_peers(peers: EmulatedPeers | None, routing: Routing) -> None:
    is_emulated = routing.workspace.buffer.emulated is not None
    assert (peers is not None) == is_emulated, "emulated peers need their tokens, and real ones bring their own"
    if peers:
        assert all(
            one.is_contiguous() and len(one) == routing.fabric.world for one in (*peers.tokens, peers.returned)
        )
        assert peers.tokens.x.shape[1] <= routing.rows_per_rank, "a peer's tokens must fit its slots"
