"""The product in float32, and how far an output is from it."""

import torch
import torch.nn.functional as F

from agg.benchmark.plan.memory import SLAB_ELEMENTS

ERROR_BLOCK = 128


def reference_product(a: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """In full float32, whose own error is a thousandth of the tolerances."""
    torch.set_float32_matmul_precision("highest")
    product = torch.empty(len(a), len(weight), dtype=torch.float32, device=a.device)
    weight_rows = _slab_rows(a.shape[1])
    a_rows = _slab_rows(max(a.shape[1], min(weight_rows, len(weight))))
    for weight_slab, columns in zip(weight.split(weight_rows), product.split(weight_rows, dim=1), strict=True):
        wide = weight_slab.float().T
        for a_slab, part in zip(a.split(a_rows), columns.split(a_rows), strict=True):
            part.copy_(a_slab.float() @ wide)
    return product


def rel_error(out: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """The largest ‖out − ref‖ / ‖ref‖ over 128 × 128 blocks; NaN if any element is.

    A norm over the whole matrix would hide one stale step in one tile.
    """
    rows = _slab_rows(out.shape[1])
    worst = [
        (_block_norms(got.float() - wanted) / _block_norms(wanted).clamp(min=1e-30)).max()
        for got, wanted in zip(out.split(rows), reference.split(rows), strict=True)
    ]
    return torch.stack(worst).max()


def differs(gathered: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    """Whether any bit differs."""
    rows = _slab_rows(a.shape[1])
    slabs = zip(gathered.view(torch.int16).split(rows), a.view(torch.int16).split(rows), strict=True)
    return torch.stack([(got != wanted).any() for got, wanted in slabs]).any()


def _slab_rows(columns: int) -> int:
    return max(1, SLAB_ELEMENTS // columns // ERROR_BLOCK) * ERROR_BLOCK


def _block_norms(matrix: torch.Tensor) -> torch.Tensor:
    padded = F.pad(matrix, (0, -matrix.shape[1] % ERROR_BLOCK, 0, -matrix.shape[0] % ERROR_BLOCK))
    blocks = padded.view(len(padded) // ERROR_BLOCK, ERROR_BLOCK, -1, ERROR_BLOCK)
    return blocks.square().sum(dim=(1, 3)).sqrt()
