"""The baselines' steps that torch has no single kernel for. Servers bring such kernels of their own."""

import torch
import triton
import triton.language as tl

from agg.kernels.protocol.instructions import loop_bound, narrow, widen
from agg.kernels.triton_differences import FP_FUSION

_ROWS, _COLUMNS = tl.constexpr(4), tl.constexpr(512)


@triton.jit(do_not_specialize=["height", "terms"])
def sum_rows_kernel(
    rows: tl.tensor, places: tl.tensor, scales: tl.tensor, out: tl.tensor, height: tl.tensor, terms: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    down = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
    across = (tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    accumulator = tl.full((_ROWS, _COLUMNS), 0, tl.float32)
    for term in range(0, loop_bound(terms)):
        place = tl.load(places + down * terms + term, down < height, -1)
        values = tl.load(rows + place * WIDTH + across, (place >= 0) & (across < WIDTH), 0.0)
        accumulator += widen(values) * tl.load(scales + place, place >= 0, 0.0)
    tl.store(
        out + down * WIDTH + across, narrow(accumulator, out.dtype.element_ty), (down < height) & (across < WIDTH)
    )


@triton.jit(do_not_specialize=["height"])
def activate_kernel(gate_up: tl.tensor, out: tl.tensor, height: tl.tensor, WIDTH: tl.constexpr) -> None:
    down = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
    across = (tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    inside = (down < height) & (across < WIDTH)
    gate = widen(tl.load(gate_up + down * 2 * WIDTH + across, inside, 0.0))
    up = widen(tl.load(gate_up + (down * 2 + 1) * WIDTH + across, inside, 0.0))
    tl.store(out + down * WIDTH + across, narrow(gate / (1 + tl.exp(-gate)) * up, out.dtype.element_ty), inside)


def _grid(out: torch.Tensor) -> tuple[int, int]:
    return triton.cdiv(len(out), _ROWS.value), triton.cdiv(out.shape[1], _COLUMNS.value)


def sum_rows(places: torch.Tensor, scales: torch.Tensor, out: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Row i of `out` is the sum of the `rows` at `places[i]`, each times its scale. A place of -1 is none."""
    if not len(rows):
        return out.zero_()
    sum_rows_kernel[_grid(out)](rows, places, scales, out, len(out), places.shape[1], out.shape[1], **FP_FUSION)
    return out


def activate(out: torch.Tensor, gate_up: torch.Tensor) -> torch.Tensor:
    """SiLU of the left half of each row, times the right half."""
    if len(out):
        activate_kernel[_grid(out)](gate_up, out, len(out), out.shape[1], **FP_FUSION)
    return out
