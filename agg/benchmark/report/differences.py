"""What differs between two runs' options or environments, in words."""

from collections.abc import Mapping
from typing import Any

_UNKNOWN = "not recorded"


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    if before == now:
        return []
    before, now = _flat(before), _flat(now)
    return [
        f"{key}: was {before.get(key, _UNKNOWN)}, now {now.get(key, _UNKNOWN)}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]


def environment_differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The commands are left out: they always differ in their output, and the rows show the rest."""
    return differences(
        *({key: facts[key] for key in facts if key not in ("command", "resumed")} for facts in (before, now))
    )


def _flat(facts: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in facts.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
