"""The operands of what follows an all-reduce."""

import math
from typing import NamedTuple

import torch

from agg.errors import BadInput
from agg.kernels.protocol.all_reduce import Epilogue
from agg.ops.operands import check_matrix
from agg.ops.workspace import Workspace

DEFAULT_EPS = 1e-6
_TENSORS = ("bias", "residual", "norm_weight", "normed")


class AfterSum(NamedTuple):
    """out = sum + bias + residual, and normed = out / √(mean(out²) + eps) · norm_weight, by rows."""

    bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    norm_weight: torch.Tensor | None = None
    normed: torch.Tensor | None = None
    eps: float = DEFAULT_EPS

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: one for name in _TENSORS if (one := getattr(self, name)) is not None}

    def check(self, m: int, n: int, workspace: Workspace) -> None:
        assert (self.norm_weight is None) == (self.normed is None)
        if not (math.isfinite(self.eps) and self.eps >= 0):
            raise BadInput(f"eps cannot be {self.eps!r}. Use a small number from 0 up, such as {DEFAULT_EPS}.")
        for name, tensor in self.tensors.items():
            if name in ("residual", "normed"):
                check_matrix(name, tensor, (m, n), workspace)
            elif tensor.shape != (n,):
                raise BadInput(f"{name} has shape {tuple(tensor.shape)}. It must be ({n},).")
            else:
                check_matrix(name, tensor[None], (1, n), workspace)

    def for_kernel(self, m: int) -> Epilogue:
        return Epilogue(m, self.bias, self.residual, self.norm_weight, self.normed, float(self.eps))


PLAIN_SUM = AfterSum()
