"""What has changed between two runs: a time, their options or their environments."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from agg.benchmark.records.results import Timing

DEFAULT_THRESHOLD = 0.05


class Change(NamedTuple):
    verdict: str  # faster, slower, same or too noisy
    ratio: float  # new over old
    error: float | None  # of that ratio, at 95%; None without samples


class Rule(NamedTuple):
    threshold: float
    use_samples: bool

    def judge(self, old: Timing, new: Timing) -> Change:
        """Too noisy if the samples allow both no change and one of the threshold. Otherwise the medians decide."""
        ratio, error = new.median_ms / old.median_ms, None
        if self.use_samples and (old_error := old.error) is not None and (new_error := new.error) is not None:
            error, factor = math.hypot(old_error, new_error), max(ratio, 1 / ratio)
            if factor <= 1 + error and factor * (1 + error) > 1 + self.threshold:
                return Change("too noisy", ratio, error)
        return Change(self._by_medians(old, new), ratio, error)

    def has_changed(self, old: Timing, new: Timing) -> bool:
        """Sorts the samples only where the medians leave it open."""
        return self._by_medians(old, new) != "same" and self.judge(old, new).verdict != "too noisy"

    def _by_medians(self, old: Timing, new: Timing) -> str:
        if new.median_ms > old.median_ms * (1 + self.threshold):
            return "slower"
        return "faster" if old.median_ms > new.median_ms * (1 + self.threshold) else "same"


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
