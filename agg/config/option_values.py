"""The values that each kernel option accepts, from Python, from TOML and from the command line."""

import numbers
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from agg.config.backends import ALGORITHMS, BACKENDS, MECHANISMS
from agg.config.names import choose
from agg.config.targets import ByTarget
from agg.config.tiles import MAX_SPLIT_PARTS, TILE_EDGES
from agg.errors import BadInput

# Leaves an option to the tuning cache, or else to the default.
AUTO: Literal["auto"] = "auto"
OptionValue = int | str | ByTarget
Accepted = range | tuple[int, ...] | tuple[str, ...]

_MOST_SMS = 1024
_SWITCH = (False, True)


class _Option(NamedTuple):
    number: int  # in `torch.ops.agg.*`. Exported programs store it, so it is never changed or used again.
    accepted: Accepted


_OPTIONS: Mapping[str, _Option] = {
    "num_comm_sms": _Option(0, range(1, _MOST_SMS)),
    "num_intra_comm_sms": _Option(1, range(_MOST_SMS)),
    "chunk_kib": _Option(2, range(1, 65537)),
    "block_m": _Option(3, TILE_EDGES),
    "block_n": _Option(4, TILE_EDGES),
    "block_k": _Option(5, TILE_EDGES),
    "group_m": _Option(6, range(1, 257)),
    "num_stages": _Option(7, range(1, 17)),
    "num_warps": _Option(8, (4, 8)),
    "opt_level": _Option(9, range(4)),
    "split_tiles": _Option(10, range(MAX_SPLIT_PARTS + 1)),
    "split_parts": _Option(11, range(1, 17)),
    "stage_helpers": _Option(12, range(_MOST_SMS + 1)),
    "rejoin": _Option(13, _SWITCH),
    "taper_parts": _Option(14, _SWITCH),
    "lockstep": _Option(15, _SWITCH),
    "fast_accum": _Option(16, _SWITCH),
    "mechanism": _Option(17, MECHANISMS),
    "backend": _Option(18, BACKENDS),
    "algorithm": _Option(19, ALGORITHMS),
    "batch_invariant": _Option(20, _SWITCH),
    "flags_in_data": _Option(21, _SWITCH),
}
OPTION_NAMES = tuple(_OPTIONS)
_SWITCHES = tuple(name for name, option in _OPTIONS.items() if option.accepted is _SWITCH)
_WORDS = {"mechanism": MECHANISMS, "backend": BACKENDS, "algorithm": ALGORITHMS}
_NAMES_BY_NUMBER = {option.number: name for name, option in _OPTIONS.items()}
_SM_COUNTS = {
    "num_comm_sms": "a whole number from 1 to one less than the SM count, or auto",
    "num_intra_comm_sms": "a whole number from 0 to num_comm_sms",
}


def accepted_values(name: str) -> Accepted:
    return _OPTIONS[name].accepted


def encode_option(name: str, value: int | str) -> tuple[int, int]:
    """The two integers as which it passes through `torch.ops.agg.*`."""
    return _OPTIONS[name].number, _WORDS[name].index(value) if name in _WORDS else int(value)


def decode_option(number: int, code: int) -> tuple[str, int | str]:
    name = _NAMES_BY_NUMBER[number]
    if name in _WORDS:
        return name, _WORDS[name][code]
    return name, bool(code) if name in _SWITCHES else code


def describe_accepted(name: str) -> str:
    if name in _SWITCHES:
        return "true or false"
    accepted = accepted_values(name)
    if isinstance(accepted, range):
        return _SM_COUNTS.get(name, f"a whole number from {accepted[0]} to {accepted[-1]}")
    return "one of " + ", ".join(map(str, accepted))


def check_value(name: str, value: object) -> OptionValue:
    """A Python value, with every branch of it. Nothing is converted: neither "3" nor True is a count."""
    if not isinstance(value, ByTarget):
        return _check_plain(name, value, "")
    return ByTarget(**{target: _check_plain(name, its, f" for {target}") for target, its in value.branches})


def _check_plain(name: str, value: object, where: str) -> OptionValue:
    if isinstance(value, str) and value in (AUTO, *_WORDS.get(name, ())):
        return value
    if isinstance(value, numbers.Integral) and isinstance(value, bool) == (name in _SWITCHES):
        number = value if isinstance(value, bool) else int(value)
        if number in accepted_values(name):
            return number
    is_quoted = isinstance(value, str) and name not in _WORDS and _read_word(value) is not value
    quotes = ", without quotes" if is_quoted else ""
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
    value = _as_name(written if typed else _read_word(written))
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
    branches = {target.strip().lower().replace("-", "_"): _as_name(value) for target, value in table.items()}
    if len(branches) < len(table):
        raise BadInput("a target is named twice. Keep one.")
    return ByTarget(**branches)


def _as_name(value: object) -> object:
    word = value.strip().lower() if isinstance(value, str) else None
    return word if word in (AUTO, *MECHANISMS, *BACKENDS, *ALGORITHMS) else value


def _read_word(value: object) -> object:
    word = value.strip().lower() if isinstance(value, str) else ""
    return int(word) if re.fullmatch("[0-9]{1,10}", word) else {"true": True, "false": False}.get(word, value)
