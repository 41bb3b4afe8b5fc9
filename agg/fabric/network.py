"""The host's side of the puts between nodes: the table that tells a kernel where they go."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from agg.fabric.symmetric import Symmetric
from agg.kernels import network as layout


class Route(NamedTuple):
    """One step's put. The addresses are of whole buffers."""

    source: int
    target: int
    target_signals: int
    sender: int
    receiver: int


@dataclass(frozen=True)
class Network:
    table: torch.Tensor
    signals: Symmetric


def signal_bytes(world: int) -> int:
    return world * layout.SIGNAL_ROW_BYTES.value


def make_network(
    signals: Symmetric, relays: Sequence[int], routes: Sequence[Route], bytes_per_s: float | None
) -> Network:
    """`bytes_per_s` paces a modelled network."""
    table = [0] * layout.ROUTES.value + [value for route in routes for value in route]
    table[layout.LOCAL_WORLD.value] = len(relays)
    table[layout.SIGNALS.value] = signals.local.data_ptr()
    table[layout.FS_PER_BYTE.value] = round(1e15 / bytes_per_s) if bytes_per_s else 0
    table[layout.RELAYS.value : layout.RELAYS.value + len(relays)] = relays
    return Network(torch.tensor(table, device=signals.local.device), signals)
