"""A sweep's rows: each case that was asked for, with every combination of the options given as lists."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from agg.errors import BadInput
from agg.plan.job import Given, RowRequest
from agg.plan.names import choose
from agg.plan.overrides import given_options
from agg.plan.settings import Settings
from agg.plan.shapes import Shape, check_shape, parse_shape
from agg.plan.variants import VARIANTS, parse_size

MAX_ROWS = 100_000


class Case(NamedTuple):
    shape: Shape
    variant: str | None = None


def ag_gemm_cases(settings: Settings, placement: str, world: int) -> list[Case]:
    if settings.sizes is not None or settings.variant is not None:
        raise BadInput("Sizes and variants are for the gather alone. Add --op gather, or use --shapes.")
    if settings.shapes is None:
        sizes = {"cpu": (128, 256, 512), "shared": (4096, 8192, 16384)}.get(placement, (4096, 8192, 16384, 32768))
        # Rounded up to what the world size divides.
        rounded = dict.fromkeys(size + -size % (8 * world) for size in sizes)
        return [Case(Shape(size, size // world, size)) for size in rounded]
    written = _not_empty(settings.shapes, "shapes", "--shapes 4096,8192")
    shapes = [parse_shape(text, world) for text in written]
    return [Case(check_shape(shape, world, text)) for shape, text in zip(shapes, written, strict=True)]


def gather_cases(settings: Settings, placement: str, world: int) -> list[Case]:
    if settings.shapes is not None:
        raise BadInput("The gather alone has no GEMM shapes. Give the size of A, as in --sizes 1MiB,256MiB.")
    default_sizes = ["256KiB"] if placement == "cpu" else ["1MiB", "16MiB", "256MiB"]
    sizes = _not_empty(default_sizes if settings.sizes is None else settings.sizes, "sizes", "--sizes 1MiB,256MiB")
    written = _not_empty(
        ["default"] if settings.variant is None else settings.variant, "variants", "--variant 1core"
    )
    names = [choose("variant", name, VARIANTS) for name in written]
    _check_count(len(sizes) * len(names))
    return [Case(VARIANTS[name].shape(parse_size(size), world), name) for name in names for size in sizes]


def _not_empty(items: Sequence[str], what: str, example: str) -> Sequence[str]:
    if not items:
        raise BadInput(f"The list of {what} is empty. Name at least one, as in {example}.")
    return items


def request_rows(
    cases: Sequence[Case], op: str, dtype: str, world: int, settings: Settings, environ: Mapping[str, str]
) -> tuple[RowRequest, ...]:
    _check_count(len(cases))
    given = [given_options(case.shape, world, settings, environ) for case in cases]
    _check_count(sum(math.prod(len(option.choices()) for option in options.values()) for options in given))
    seen: Counter[str] = Counter()
    rows = []
    for case, options in zip(cases, given, strict=True):
        for label, chosen in _combinations(options):
            name = "-".join(filter(None, (op, case.variant, str(case.shape), dtype, label)))
            seen[name] += 1
            rows.append(
                RowRequest(name + (f"-{seen[name]}" if seen[name] > 1 else ""), case.shape, chosen, case.variant)
            )
    return tuple(rows)


def _combinations(options: dict[str, Given]) -> Iterator[tuple[str, dict[str, Given]]]:
    """Each with the part of a row's id that tells it from the others."""
    listed = [name for name, option in options.items() if len(option.choices()) > 1]
    for choices in itertools.product(*(option.choices() for option in options.values())):
        chosen = dict(zip(options, choices, strict=True))
        yield "-".join(f"{name}={str(chosen[name].value).lower()}" for name in listed), chosen


def _check_count(rows: int) -> None:
    if rows > MAX_ROWS:
        raise BadInput(
            f"This sweep has {rows:,} rows, and the limit is {MAX_ROWS:,}. Shorten its lists, or split it."
        )
