"""A buffer that every rank has."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Symmetric:
    """Both tensors are on this rank's device."""

    local: torch.Tensor  # uint8
    addresses: torch.Tensor  # int64: where this rank reaches the buffer of each rank of its node, and of no other
    mapped: tuple[torch.Tensor, ...] = ()  # keeps those addresses valid
