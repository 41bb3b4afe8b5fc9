"""What the back ends of an all-reduce share: the operands that follow the sum, and the second shot's epoch."""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.protocol.instructions import device_function


class Epilogue(NamedTuple):
    """What is None is left out. The sum with the bias and the residual goes to the call's output."""

    m: tl.tensor  # the rows before any padding
    bias: tl.tensor | None
    residual: tl.tensor | None
    norm_weight: tl.tensor | None
    normed: tl.tensor | None
    eps: tl.tensor


@device_function
def second_epoch(epoch: tl.tensor) -> tl.tensor:
    """As `next_epoch` for the other buffer."""
    return tl.where(epoch == -1, 2, epoch + 1)
