"""The kernel's options and the values that each accepts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from agg.errors import BadInput
from agg.plan.names import ELEMENT_BYTES, choose

# Of a thread's 255 registers the accumulator can take 128, and a CTA has 256 threads at most.
MAX_TILE_ELEMENTS = 128 * 256
MAX_SPLIT_PARTS = 240

OptionValue = bool | int | Literal["auto"]


@dataclass(frozen=True)
class KernelOptions:
    """Everything that one launch depends on besides its operands. Nothing is left open."""

    num_comm_sms: int
    num_intra_comm_sms: int
    rejoin: bool
    chunk_kib: int
    block_m: int
    block_n: int
    block_k: int
    group_m: int
    num_stages: int
    num_warps: int
    split_tiles: int = 0
    split_parts: int = 1
    taper_parts: bool = False
    stage_helpers: int = 0
    lockstep: bool = False

    @property
    def comm_ctas(self) -> int:
        """On one node, the part of the budget that J leaves for other nodes computes."""
        return self.num_intra_comm_sms or self.num_comm_sms

    def check_split_tiles(self, shard_bytes: int) -> None:
        most = most_split_parts(self.block_m, self.block_n, shard_bytes)
        if self.split_tiles * self.split_parts > most:
            raise BadInput(
                f"split_tiles = {self.split_tiles} in split_parts = {self.split_parts} each makes more partial "
                f"sums than the workspace holds. Keep their product at most {most}."
            )


@dataclass(frozen=True)
class GatherOptions:
    """For the gather alone, in which every CTA copies."""

    num_comm_sms: int
    chunk_kib: int

    @property
    def comm_ctas(self) -> int:
        return self.num_comm_sms


_TILE_EDGES = (16, 32, 64, 128, 256)
MIN_BLOCK_M = _TILE_EDGES[0]

# The SM counts' upper bounds come from the device: see `agg.plan.resolve_ag_gemm`.
_ACCEPTED: Mapping[str, range | tuple[int, ...]] = {
    "num_comm_sms": range(2**31),
    "num_intra_comm_sms": range(2**31),
    "chunk_kib": range(1, 65537),
    "block_m": _TILE_EDGES,
    "block_n": _TILE_EDGES,
    "block_k": _TILE_EDGES,
    "group_m": range(1, 257),
    "num_stages": range(1, 17),
    "num_warps": (4, 8),
    "split_tiles": range(MAX_SPLIT_PARTS + 1),
    "split_parts": range(1, 17),
    "stage_helpers": range(1025),
}
_SWITCHES = ("rejoin", "taper_parts", "lockstep")
OPTION_NAMES = (*_ACCEPTED, *_SWITCHES)


def tile_shared_bytes(block_m: int, block_n: int, block_k: int, num_stages: int, arch: int) -> int:
    """Shared memory for the operand pipeline and, with TMA, for the half tile that is being stored beside it."""
    stage, half_tile = (block_m + block_n) * block_k, block_m * block_n // 2
    elements = num_stages * stage + half_tile if arch >= 90 else max(max(1, num_stages - 1) * stage, 2 * half_tile)
    barrier_bytes = 128
    return elements * ELEMENT_BYTES + barrier_bytes


def partial_sum_bytes(shard_bytes: int) -> int:
    """A workspace's room for split tiles, within its budget of two shards and 16 MiB beside the gathered A."""
    return min(MAX_SPLIT_PARTS * MAX_TILE_ELEMENTS * 4, 2 * shard_bytes + 15 * 2**20)


def most_split_parts(block_m: int, block_n: int, shard_bytes: int) -> int:
    return min(MAX_SPLIT_PARTS, partial_sum_bytes(shard_bytes) // (block_m * block_n * 4))


def parse_option(name: str, value: object, origin: str) -> tuple[str, OptionValue]:
    """Check one option as a user wrote it, in text or in TOML. `origin` says where, for the refusal."""
    try:
        name = choose("option", name.replace("-", "_"), OPTION_NAMES)
    except BadInput as error:
        raise BadInput(f"{origin}: {error}") from None
    word = str(value).strip().lower()
    if name in _SWITCHES:
        if word in ("true", "false"):
            return name, word == "true"
        raise BadInput(f"{origin}: {name} cannot be {value!r}. Use true or false.")
    if name == "num_comm_sms" and word == "auto":
        return name, "auto"
    accepted = _ACCEPTED[name]
    if re.fullmatch("[0-9]{1,10}", word) and int(word) in accepted:
        return name, int(word)
    if name == "num_comm_sms":
        remedy = "a whole number from 1 to one less than the SM count, or auto"
    elif name == "num_intra_comm_sms":
        remedy = "a whole number from 0 to num_comm_sms"
    elif isinstance(accepted, range):
        remedy = f"{accepted[0]} to {accepted[-1]}"
    else:
        remedy = "one of " + ", ".join(map(str, accepted))
    raise BadInput(f"{origin}: {name} cannot be {value!r}. Use {remedy}.")
