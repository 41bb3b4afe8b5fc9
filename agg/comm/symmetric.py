"""A buffer that every rank has, and the table that tells a kernel where its puts to other nodes go."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from agg.config.exchange_layout import NETWORK_ROW_BYTES, NetworkTable


@dataclass(frozen=True)
class Symmetric:
    """Both tensors are on this rank's device."""

    local: torch.Tensor  # uint8
    addresses: torch.Tensor  # int64: where this rank reaches the buffer of each rank of its node, and of no other
    mapped: tuple[torch.Tensor, ...] = ()  # keeps those addresses valid
    emulated: torch.Tensor | None = None  # uint8: what emulated peers send, laid out as it lands


class Route(NamedTuple):
    """One step's put. The addresses are of whole buffers."""

    target: int
    target_signals: int
    sender: int
    receiver: int


@dataclass(frozen=True)
class Network:
    table: torch.Tensor
    signals: Symmetric


def signal_bytes(world: int) -> int:
    return world * NETWORK_ROW_BYTES


def make_network(signals: Symmetric, routes: Sequence[Route]) -> Network:
    table = [0] * NetworkTable.ROUTES + [value for route in routes for value in route]
    table[NetworkTable.SIGNALS] = signals.local.data_ptr()
    return Network(torch.tensor(table, device=signals.local.device), signals)
