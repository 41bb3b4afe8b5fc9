"""Sweep files: TOML with the command line's settings, options and a per-shape table."""

import tomllib
from pathlib import Path
from typing import Any

from agg.errors import BadInput
from agg.files import read_text
from agg.plan.names import choose, split_list
from agg.plan.settings import Override, Settings, give

_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(("op", "dtype", "placement", "link"), ((str,), "a name in quotes")),
    **dict.fromkeys(("world", "warmup", "iters", "check_calls"), ((int,), "a whole number")),
    **dict.fromkeys(("shapes", "impls"), ((list, str, int), "a list in brackets")),
    **dict.fromkeys(("options", "per_shape"), ((dict,), "a table")),
    "timeout": ((int, float), "a number of seconds"),
}


def read_sweep_file(path: Path) -> Settings:
    text = read_text(path, "sweep file")
    try:
        values = _checked_values(tomllib.loads(text))
        options = tuple(
            give(name, value, "sweep-file", f"[options] {name} = {value}")
            for name, value in values.pop("options", {}).items()
        )
        per_shape = values.pop("per_shape", {})
        overrides = tuple(override for item in per_shape.items() for override in _overrides(*item))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"The sweep file {path} is not valid TOML: {error}.") from None
    except BadInput as error:
        raise BadInput(f"In {path}: {error}") from None
    return Settings(**values, options=options, overrides=overrides)


def _checked_values(document: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for written, value in document.items():
        key = choose("key", written.replace("-", "_"), _KINDS)
        kinds, description = _KINDS[key]
        if type(value) not in kinds:
            raise BadInput(f"{written} cannot be {value!r}. Use {description}.")
        if key in values:
            raise BadInput(f"{key} is set twice. Keep one.")
        if list in kinds:
            value = [str(item).strip() for item in value] if isinstance(value, list) else split_list(str(value))
        values[key] = value
    return values


def _overrides(shape: str, table: object) -> list[Override]:
    if not isinstance(table, dict):
        raise BadInput(
            f"per_shape.{shape} cannot be {table!r}. Use a table, as in {shape} = {{ num_comm_sms = 8 }}."
        )
    return [
        Override(shape, *give(name, value, "per-shape-table", f"[per_shape.{shape}] {name} = {value}"))
        for name, value in table.items()
    ]
