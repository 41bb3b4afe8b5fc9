"""What one place says about a sweep: the command line, or a sweep file."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from agg.benchmark.plan.job import Given
from agg.config.names import split_list
from agg.config.option_values import parse_option
from agg.errors import BadInput


class Override(NamedTuple):
    """One option for one shape, whose key is read once the world size is known."""

    shape: str
    name: str
    given: Given


@dataclass(frozen=True)
class Settings:
    """None means that this place is silent."""

    op: str | None = None
    dtype: str | None = None
    placement: str | None = None
    link: str | None = None
    world: int | None = None
    nodes: int | None = None
    inter_link: str | None = None
    shapes: list[str] | None = None
    model: str | None = None
    tokens: list[str] | None = None
    sizes: list[str] | None = None
    variant: list[str] | None = None
    impls: list[str] | None = None
    warmup: int | None = None
    iters: int | None = None
    check_calls: int | None = None
    timeout: float | None = None
    trace: bool | None = None
    tuned: bool | None = None
    options: tuple[tuple[str, Given], ...] = ()
    overrides: tuple[Override, ...] = ()

    def over(self, weaker: "Settings") -> "Settings":
        """These settings, filled in from `weaker`. Options keep their sources, which rank them later."""
        silent = {f.name: getattr(weaker, f.name) for f in fields(self) if getattr(self, f.name) is None}
        return replace(
            self, **silent, options=weaker.options + self.options, overrides=weaker.overrides + self.overrides
        )


def give(name: str, value: object, source: str, origin: str, typed: bool = False) -> tuple[str, Given]:
    """`value` may be a list, or text with commas unless it is `typed` as in TOML."""
    items = value if isinstance(value, list) else [value] if typed else split_list(str(value))
    names, values = zip(*(parse_option(name, item, origin, typed) for item in items or [value]), strict=True)
    return names[0], Given(values if len(values) > 1 else values[0], source, origin)


def split_assignment(flag: str, text: str, example: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise BadInput(f"{flag} {text!r} has no '='. Write it as in {flag} {example}.")
    return key.strip(), value.strip()
