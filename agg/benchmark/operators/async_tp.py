"""PyTorch's own overlap of matmul with all-gather or reduce-scatter, as a baseline."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from agg.comm.fabric import Fabric
from agg.errors import Unavailable, first_line


def prepare_async_tp(
    shard: torch.Tensor,
    weight: torch.Tensor,
    fabric: Fabric,
    scales: Sequence[torch.Tensor] | None = None,
    fast_accum: bool = False,
) -> Callable[[], tuple[torch.Tensor, torch.Tensor]]:
    """A call that returns the gathered A and the product, which it allocates. Collective, and runs it once."""

    def run(operators: Any, group: str) -> tuple[torch.Tensor, torch.Tensor]:
        if scales is None:
            gathered, [out] = operators.fused_all_gather_matmul(shard, [weight.T], 0, group)
        else:
            gathered, [out] = operators.fused_all_gather_scaled_matmul(
                shard,
                [weight.T],
                scales[0],
                [scales[1].T],
                0,
                group,
                [None],
                [None],
                [torch.bfloat16],
                [fast_accum],
            )
        return gathered, out

    return _prepare(run, fabric)


def prepare_async_tp_scatter(
    a: torch.Tensor,
    weight: torch.Tensor,
    fabric: Fabric,
    scales: Sequence[torch.Tensor] | None = None,
    fast_accum: bool = False,
) -> Callable[[], torch.Tensor]:
    """As `prepare_async_tp`, and returns this rank's rows of the sum."""

    def run(operators: Any, group: str) -> torch.Tensor:
        if scales is None:
            return operators.fused_matmul_reduce_scatter(a, weight.T, "sum", 0, group)
        return operators.fused_scaled_matmul_reduce_scatter(
            a, weight.T, scales[0], scales[1].T, "sum", 0, 0, group, [len(a), len(weight)],
            out_dtype=torch.bfloat16, use_fast_accum=fast_accum,
        )  # fmt: skip

    return _prepare(run, fabric)


def _prepare(run: Callable[[Any, str], Any], fabric: Fabric) -> Callable[[], Any]:
    if fabric.emulates_peers or fabric.device.type != "cuda":
        raise Unavailable("it needs real ranks on a GPU: the gpus or shared placement")
    if fabric.nodes > 1:
        raise Unavailable("it works within one node")
    if fabric.shares_device:
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    # Lets PyTorch choose its single-kernel path, at the sizes where it holds that one faster.
    os.environ.setdefault("TORCH_SYMM_MEM_ENABLE_NATIVE_ASYNC_TP", "1")
    import torch.distributed._symmetric_memory  # registers the operators

    group = dist.group.WORLD.group_name  # type: ignore[union-attr]
    refusal = None
    try:
        with fabric.blocking("setting up PyTorch's symmetric memory"):
            run(torch.ops.symm_mem, group)
    except (RuntimeError, AttributeError) as error:
        refusal = first_line(error)
    for rank, reason in enumerate(fabric.bootstrap.exchange(refusal, "set up async-tp")):
        if reason:
            raise Unavailable(f"PyTorch refused on rank {rank}: {reason}")
    return lambda: run(torch.ops.symm_mem, group)
