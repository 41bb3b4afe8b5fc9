"""The values that each kernel option accepts, from Python, from TOML and from the command line."""

import numbers
import re
from collections.abc import Mapping
from typing import Literal

from agg.config.names import choose
from agg.config.targets import ByTarget
from agg.config.tiles import MAX_SPLIT_PARTS, TILE_EDGES
from agg.errors import BadInput

# Leaves an option to the tuning cache, or else to the default.
AUTO: Literal["auto"] = "auto"
OptionValue = int | Literal["auto"] | ByTarget

_MOST_SMS = 1024
_ACCEPTED: Mapping[str, range | tuple[int, ...]] = {
    "num_comm_sms": range(1, _MOST_SMS),
    "num_intra_comm_sms": range(_MOST_SMS),
    "chunk_kib": range(1, 65537),
    "block_m": TILE_EDGES,
    "block_n": TILE_EDGES,
    "block_k": TILE_EDGES,
    "group_m": range(1, 257),
    "num_stages": range(1, 17),
    "num_warps": (4, 8),
    "opt_level": range(4),
    "split_tiles": range(MAX_SPLIT_PARTS + 1),
    "split_parts": range(1, 17),
    "stage_helpers": range(_MOST_SMS + 1),
}
_SWITCHES = ("rejoin", "taper_parts", "lockstep", "fast_accum")
OPTION_NAMES = (*_ACCEPTED, *_SWITCHES)
_SM_COUNTS = {
    "num_comm_sms": "a whole number from 1 to one less than the SM count, or auto",
    "num_intra_comm_sms": "a whole number from 0 to num_comm_sms",
}


def accepted_values(name: str) -> range | tuple[int, ...]:
    return (False, True) if name in _SWITCHES else _ACCEPTED[name]


def describe_accepted(name: str) -> str:
    if name in _SWITCHES:
        return "true or false"
    accepted = _ACCEPTED[name]
    if isinstance(accepted, range):
        return _SM_COUNTS.get(name, f"a whole number from {accepted[0]} to {accepted[-1]}")
    return "one of " + ", ".join(map(str, accepted))


def check_value(name: str, value: object) -> OptionValue:
    """A Python value, with every branch of it. Nothing is converted: neither "3" nor True is a count."""
    if not isinstance(value, ByTarget):
        return _check_plain(name, value, "")
    return ByTarget(**{target: _check_plain(name, its, f" for {target}") for target, its in value.branches})


def _check_plain(name: str, value: object, where: str) -> OptionValue:
    if isinstance(value, str) and value == AUTO:
        return AUTO
    if isinstance(value, numbers.Integral) and isinstance(value, bool) == (name in _SWITCHES):
        number = value if isinstance(value, bool) else int(value)
        if number in accepted_values(name):
            return number
    quotes = ", without quotes" if isinstance(value, str) and _read_word(value) is not value else ""
    raise BadInput(f"{name} cannot be {value!r}{where}. Use {describe_accepted(name)}{quotes}.")


def parse_option(name: str, value: object, origin: str, typed: bool = False) -> tuple[str, OptionValue]:
    """One option as a user wrote it: in text, or `typed` as in TOML. `origin` says where, for the refusal."""
    try:
        name = choose("option", name.replace("-", "_"), OPTION_NAMES)
        if isinstance(value, dict):
            return name, check_value(name, _by_target(value))
        return name, _parse_plain(name, value, typed)
    except BadInput as error:
        raise BadInput(f"{origin}: {error}") from None


def _parse_plain(name: str, written: object, typed: bool) -> OptionValue:
    value = _as_auto(written if typed else _read_word(written))
    # Left to the device, whose refusal has the range for this GPU.
    if name in _SM_COUNTS and type(value) is int and 0 <= value < 2**31:
        return value
    try:
        return check_value(name, value)
    except BadInput:
        if typed:
            raise
        raise BadInput(f"{name} cannot be {written!r}. Use {describe_accepted(name)}.") from None


def _by_target(table: dict[str, object]) -> ByTarget:
    branches = {target.strip().lower().replace("-", "_"): _as_auto(value) for target, value in table.items()}
    if len(branches) < len(table):
        raise BadInput("a target is named twice. Keep one.")
    return ByTarget(**branches)


def _as_auto(value: object) -> object:
    return AUTO if isinstance(value, str) and value.strip().lower() == AUTO else value


def _read_word(value: object) -> object:
    word = value.strip().lower() if isinstance(value, str) else ""
    return int(word) if re.fullmatch("[0-9]{1,10}", word) else {"true": True, "false": False}.get(word, value)
