"""The all-reduce on an open workspace."""

from typing import Any

import torch
from torch import Tensor

from agg.api import turns
from agg.api.operands import as_rows, flat, fresh
from agg.api.turns import Prepared
from agg.config.backends import ONE_SHOT, TWO_SHOT
from agg.config.options import KernelOptions
from agg.ops.gemm_ar.defaults import rows_needed
from agg.ops.gemm_ar.epilogue import AfterSum
from agg.ops.gemm_ar.launch import prepare_gemm_all_reduce


def matmul_all_reduce(
    opened: Any,
    a: Tensor,
    weight: Tensor,
    options: KernelOptions,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
) -> list[Tensor]:
    """A method of `OpenWorkspace`. The hidden state and, with a norm, the normed one."""

    def prepare() -> Prepared:
        rows, readable, n = as_rows(a), opened._readable(weight), weight.shape[0]
        buffers = None if opened._grows else opened.buffers
        if buffers is None:
            algorithm = ONE_SHOT if options.algorithm == ONE_SHOT else TWO_SHOT
            buffers = opened._room(rows_needed(algorithm, len(rows), opened.fabric.world), n, rows.dtype)
        outs = [fresh((*a.shape[:-1], n), a.dtype, a.is_cuda) for _ in range(1 if norm_weight is None else 2)]
        after = AfterSum(
            bias=_aligned(bias),
            residual=None if residual is None else as_rows(residual),
            norm_weight=_aligned(norm_weight),
            normed=None if norm_weight is None else flat(outs[1]),
            eps=eps,
        )
        launch = prepare_gemm_all_reduce(rows, readable, flat(outs[0]), buffers, options, after)
        given = bias is not None, residual is not None, norm_weight is not None
        return launch, outs, (a.shape, n, given), (rows, readable, after)

    return opened.turns.take(turns.MATMUL_ALL_REDUCE, a.shape, prepare)


def _aligned(vector: Tensor | None) -> Tensor | None:
    if vector is None or (vector.is_contiguous() and not vector.data_ptr() % 16):
        return vector
    return vector.clone(memory_format=torch.contiguous_format)
