"""Options under which a row's bits depend neither on the other rows nor on their number."""

from collections.abc import Mapping
from typing import Any

from agg.config.backends import PORTABLE, TWO_SHOT, asks_for_sm90
from agg.errors import BadInput

# Between the tiles of decoding and of prefill, and within every supported GPU's shared memory.
_TILE_EDGE, _STEP_BYTES = 128, 128


def with_one_order_of_sums(given: Mapping[str, Any], operand_bytes: int, all_reduces: bool) -> dict[str, Any]:
    """`given`, and for every M the same value of each other option that decides how a row is summed."""
    block_m = given.get("block_m", _TILE_EDGE // 2 if given.get("num_warps") == 4 else _TILE_EDGE)
    tile = {"block_m": block_m, "block_n": _TILE_EDGE, "block_k": _STEP_BYTES // operand_bytes}
    fixed = {**tile, "num_warps": 8 if block_m >= _TILE_EDGE else 4, "split_tiles": 0, "split_parts": 1}
    if all_reduces and asks_for_sm90(given):
        raise BadInput("Only the portable all-reduce is batch-invariant. Leave backend and mechanism at auto.")
    return {**fixed, **({"algorithm": TWO_SHOT, "backend": PORTABLE} if all_reduces else {}), **given}


def check_batch_invariant(given: Mapping[str, Any]) -> None:
    if given.get("batch_invariant") and given.get("split_tiles"):
        raise BadInput(
            f"split_tiles = {given['split_tiles']} sums the last tiles' rows in another order than the rest, "
            "which batch_invariant forbids. Leave one of the two out."
        )
