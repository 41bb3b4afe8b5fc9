"""What a plug-in of the benchmark is given."""

from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Case:
    """One row of a sweep, on one rank. The benchmark refills `a` and `weight` in place between calls.

    For `ag-gemm`, `a` is M / world × K, and the result is all ranks' `a` times `weight`ᵀ, M × N.
    For `gemm-rs`, `a` is M × K, and the result is this rank's M / world rows of all ranks' sum of `a` · `weight`ᵀ.
    For `gemm-ar` it is all M rows of that sum.
    """

    op: str
    a: torch.Tensor
    weight: torch.Tensor  # N × K
    group: dist.ProcessGroup
    rank: int
    world: int
