"""The variants of `--op gather`. docs/gather.md's table is generated from the one here."""

import re
from dataclasses import dataclass
from typing import Any

from agg.benchmark.plan.shapes import MAX_EXTENT
from agg.config.names import ELEMENT_BYTES
from agg.config.shape import Shape
from agg.errors import BadInput


@dataclass(frozen=True)
class Variant:
    summary: str
    k: int
    extra_rows: int = 0  # per rank, beyond those that the size asks for
    num_comm_sms: int | None = None  # None leaves it to the user
    chunk_kib: int | None = None  # a default, which the user may override
    columns: slice | None = None
    repeats_rows: bool = False

    @property
    def selects(self) -> bool:
        """Whether the result is a part of A in a buffer of its own."""
        return self.columns is not None or self.repeats_rows

    def shape(self, size_bytes: int, world: int) -> Shape:
        """A is M × K, with the most whole rows per rank that the size holds. The result has N of its columns."""
        rows_per_rank = max(1, size_bytes // (world * self.k * ELEMENT_BYTES)) + self.extra_rows
        return Shape(world * rows_per_rank, len(range(self.k)[self.columns or slice(None)]), self.k)


# A variant with a `base` states only what differs from it.
DECLARED: dict[str, dict[str, Any]] = {
    "default": {"summary": "tiles of rows, in parallel over the communication CTAs", "k": 4096},
    "1core": {"base": "default", "summary": "a single program", "num_comm_sms": 1},
    "smallest_tile": {"base": "default", "summary": "8 rows of 1 KiB at a time", "k": 512, "chunk_kib": 1},
    "ragged_last_tile": {"base": "default", "summary": "short last tiles", "k": 4104, "extra_rows": 1},
    "first_columns": {"base": "default", "summary": "a slice from the first column", "columns": slice(0, 512)},
    "last_columns": {"base": "default", "summary": "an unaligned slice to the end", "columns": slice(-67, None)},
    "full_width": {"base": "default", "summary": "a slice of every column", "columns": slice(None)},
    "repeated_rows": {"base": "default", "summary": "a random row index with duplicates", "repeats_rows": True},
    "large_k": {"base": "1core", "summary": "rows of 128 KiB", "k": 65536},
}  # fmt: skip


def _fields(name: str) -> dict[str, Any]:
    stated = dict(DECLARED[name])
    return (_fields(stated.pop("base")) if "base" in stated else {}) | stated


VARIANTS = {name: Variant(**_fields(name)) for name in DECLARED}

_SIZE = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*(?:([kmg])(i?))?b\s*")
_MAX_BYTES = MAX_EXTENT * 512


def parse_size(text: str) -> int:
    found = _SIZE.fullmatch(text.lower())
    if not found:
        raise BadInput(f"{text!r} is not a size. Write a number and a unit, as in 512KiB, 256MiB or 1GB.")
    size_bytes = int(float(found[1]) * (1024 if found[3] else 1000) ** " kmg".index(found[2] or " "))
    if not 0 < size_bytes <= _MAX_BYTES:
        raise BadInput(f"Size {text} is out of range. Use 1B to {_MAX_BYTES >> 30}GiB.")
    return size_bytes
