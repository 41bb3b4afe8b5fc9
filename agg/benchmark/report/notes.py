"""The sentences below a sweep's tables."""

import math
from collections.abc import Iterable, Sequence

from agg.benchmark.records.flags import throttle_reasons
from agg.benchmark.records.results import Row
from agg.config.shape import Shape

_FLAGS = {
    "noisy": "a median is uncertain by over 2%; a larger --iters narrows it",
    "unsteady": "the clock was still moving when the warm-up's time ran out; a larger --warmup waits longer",
    "clocks differ": "the implementations ran at clocks over 3% apart, so their ratios are partly the clock's",
}


def row_notes(rows: Sequence[Row]) -> list[str]:
    notes = [f"{impl} did not run: {why}." for row in rows for impl, why in (row.skipped or {}).items()]
    if rows[0].placement != "cpu":
        notes += [f"{flag}: {_FLAGS[flag]}." for row in rows for flag in row.flags or [] if flag in _FLAGS]
        if reasons := sorted({reason for row in rows for reason in throttle_reasons(row)}):
            notes.append(f"throttled: the GPU lowered its clock for {', '.join(reasons)}.")
    notes += [f"{row.shape} failed: {row.error}" for row in rows if row.error]
    return list(dict.fromkeys(notes))


def where_fusing_pays(rows: Sequence[Row]) -> list[str]:
    """A sentence for each of a model's layers, and one for all other shapes."""
    by_label: dict[str | None, dict[Shape, bool]] = {}
    for row in rows:
        fused, serial = row.timing("fused"), row.timing("serial")
        # One sample says nothing about the noise.
        if fused and serial and math.isfinite(error := math.hypot(fused.error or 0, serial.error or 0)):
            shapes = by_label.setdefault(row.label, {})
            faster = fused.median_ms * (1 + error) < serial.median_ms
            shapes[row.shape] = shapes.get(row.shape, False) or faster
    return [f"Fusing {_verdict(pays)}{f' for {label}' if label else ''}." for label, pays in by_label.items()]


def _verdict(pays: dict[Shape, bool]) -> str:
    """It pays where some row's `fused` beats its `serial` by more than the noise."""
    by_work = sorted(pays, key=lambda shape: shape.flops)
    paying, others = ([shape for shape in by_work if pays[shape] == wanted] for wanted in (True, False))
    if not paying:
        return "does not pay at any of these shapes"
    if not others:
        return f"pays at every shape, from {paying[0]} up" if len(paying) > 1 else f"pays at {paying[0]}"
    if others[-1].flops < paying[0].flops:
        return f"starts to pay at {paying[0]}"
    return f"pays at {_listed(paying)}, and not at {_listed(others)}"


def _listed(shapes: Iterable[Shape]) -> str:
    return ", ".join(map(str, shapes))
