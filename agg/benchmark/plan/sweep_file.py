"""Sweep files: TOML with the command line's settings, options and a per-shape table."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agg.benchmark.plan.experts.choice import is_drawn
from agg.benchmark.plan.job import Given
from agg.benchmark.plan.links import is_built_in
from agg.benchmark.plan.models.lookup import is_preset
from agg.benchmark.plan.settings import AXES, Override, Settings, give, split_paths
from agg.benchmark.plan.shapes import grouped_digits
from agg.config.names import choose, split_list
from agg.config.option_values import OPTION_NAMES
from agg.errors import BadInput
from agg.files import read_text

_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(("placement", "inter_link", "epilogue"), ((str,), "a name in quotes")),
    **dict.fromkeys(("op", "dtype", "link", "model", "routing"), ((str, list), "a name in quotes")),
    "world": ((int, list), "a whole number"),
    **dict.fromkeys(("nodes", "warmup", "iters", "check_calls"), ((int,), "a whole number")),
    **dict.fromkeys(("experts", "top_k", "routing_seed"), ((int,), "a whole number")),
    **dict.fromkeys(("shapes", "tokens", "sizes", "variant", "impls"), ((list, str, int), "a list in brackets")),
    **dict.fromkeys(("options", "per_shape"), ((dict,), "a table")),
    "link_latency": ((str,), 'a time in quotes, as in "2.5us"'),
    "timeout": ((int, float), "a number of seconds"),
    **dict.fromkeys(("trace", "tuned", "backward", "energy"), ((bool,), "true or false")),
}


@contextmanager
def read_toml(path: Path, what: str) -> Iterator[dict[str, Any]]:
    """A refusal in the body names the file."""
    text = read_text(path, what)
    try:
        yield tomllib.loads(text)
    except BadInput as error:
        raise BadInput(f"In {path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"The {what} {path} is not valid TOML: {error}. Correct it.") from None


def read_sweep_file(path: Path) -> Settings:
    with read_toml(path, "sweep file") as document:
        values = _checked_values(document)
        if not values:
            raise BadInput("nothing is set. Add a setting, as in shapes = [4096], or leave the file out.")
        options = tuple(_options("[options]", values.pop("options", {}), "sweep-file"))
        per_shape = values.pop("per_shape", {})
        overrides = tuple(override for item in per_shape.items() for override in _overrides(*item))
        lists = {key: _items(key, values.pop(key), path.parent) for key in AXES if key in values}
        if "routing" in values:
            values["routing"] = _items("routing", values["routing"], path.parent)
        texts = {key: text for key in ("tokens", "shapes") if isinstance(text := document.get(key), str)}
        notes = tuple(note for key, text in texts.items() for note in grouped_digits(f"{key} =", text))
        return Settings(**values, options=options, overrides=overrides, notes=notes).with_lists(**lists)


def _items(axis: str, written: list[Any], folder: Path) -> list[Any]:
    """A path counts from the sweep file's folder, so that the files can move together."""
    if axis == "world":
        return written
    is_name = {"link": is_built_in, "model": is_preset, "routing": is_drawn}.get(axis, bool)

    def located(text: str) -> str:
        return str(folder / text) if text and not is_name(text) and os.path.exists(folder / text) else text

    return [located(item) for text in written for item in split_paths(located(text))]


def _checked_values(document: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for written, value in document.items():
        if _plain(written) in OPTION_NAMES:
            raise BadInput(f"{written} is a kernel option. Move it below a line that says [options].")
        key = choose("key", _plain(written), _KINDS)
        kinds, description = _KINDS[key]
        if type(value) not in kinds:
            quotes = ", without quotes" if isinstance(value, str) else ""
            raise BadInput(f"{written} cannot be {value!r}. Use {description}{quotes}.")
        if key in values:
            raise BadInput(f"{key} is set twice. Keep one.")
        if key in (*AXES, "routing"):
            value = value if isinstance(value, list) else [value]
            if wrong := [item for item in value if type(item) is not kinds[0]]:
                raise BadInput(f"{written} cannot hold {wrong[0]!r}. Use {description} for each.")
        elif list in kinds:
            value = [str(item).strip() for item in value] if isinstance(value, list) else split_list(str(value))
        values[key] = value
    return values


def _overrides(shape: str, table: object) -> list[Override]:
    if not isinstance(table, dict):
        raise BadInput(
            f"per_shape.{shape} cannot be {table!r}. Use a table, as in {shape} = {{ num_comm_sms = 8 }}."
        )
    return [Override(shape, *option) for option in _options(f"[per_shape.{shape}]", table, "per-shape-table")]


def _options(heading: str, table: dict[str, Any], source: str) -> Iterator[tuple[str, Given]]:
    for name, value in table.items():
        if _plain(name) in _KINDS:
            raise BadInput(f"{name} is for the whole sweep, but stands below {heading}. Move it above every table.")
        yield give(name, value, source, f"{heading} {name} = {as_toml(value)}", typed=True)


def as_toml(value: object) -> str:
    """Roughly as it was written."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {as_toml(its)}" for key, its in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _plain(key: str) -> str:
    return key.strip().lower().replace("-", "_")
