"""Checks of `agg.matmul_all_reduce` on two ranks, against whole tensors in float64."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import agg
from tests.api.workers.harness import DEVICE, integers, leaf, own, same, warns_once


def check_block_end(call, dtype, tolerance):
    """`call` takes this rank's operands, and gives the normed and the hidden state."""
    sizes = (3, 1, 16), (24, 16), (24,), (3, 1, 24), (24,)
    whole = [leaf(integers(*size, dtype=torch.float64)) for size in sizes]
    grads = [integers(3, 1, 24, dtype=torch.float64) for _ in range(2)]
    hidden = F.linear(*whole[:3]) + whole[3]
    torch.autograd.backward([normed := F.rms_norm(hidden, [24], whole[4], 0.25), hidden], grads)

    def parts(tensors):
        return [own(one, -1) if index < 2 else one for index, one in enumerate(tensors)]

    ours = [leaf(one.to(dtype)) for one in parts(whole)]
    outs = call(*ours)
    torch.autograd.backward(outs, [grad.to(dtype) for grad in grads])
    same(outs[1], hidden)
    for got, right in zip(
        [outs[0], *(one.grad for one in ours)], [normed, *parts(one.grad for one in whole)], strict=True
    ):
        assert (got.double() - right).norm() < tolerance * right.norm()


def the_all_reduce_has_the_results_and_gradients_of_a_whole_block_end():
    with agg.Workspace(max_rows=8, k=24) as workspace:

        def end(a, weight, bias, residual, norm_weight):
            extras = {"bias": bias, "residual": residual, "norm_weight": norm_weight}
            return agg.matmul_all_reduce(a, weight, workspace, eps=0.25, **extras)

        def recomputed(*operands):
            return checkpoint(end, *operands, use_reentrant=False)

        # Each figure is rounded to 8 bits twice at most.
        for call in (end, torch.compile(recomputed, backend="aot_eager", fullgraph=True)):
            check_block_end(call, torch.bfloat16, 2**-7)
        with warns_once("float32"):
            check_block_end(end, torch.float32, 1e-6)


def both_algorithms_give_every_rank_the_same_bits():
    a, weight = torch.randn(3, 16).to(DEVICE, torch.bfloat16), torch.randn(24, 16).to(DEVICE, torch.bfloat16)
    with agg.Workspace(max_rows=8, k=24) as workspace:
        outs = [
            agg.matmul_all_reduce(
                own(a, 1), own(weight, 1).clone(), workspace, options=agg.KernelOptions(algorithm=name)
            )
            for name in ("one-shot", "two-shot")
        ]
    everyones = [None, None]
    dist.all_gather_object(everyones, [out.tolist() for out in outs])
    assert everyones == [[outs[0].tolist()] * 2] * 2


def the_all_reduce_takes_dtensors_or_no_rows_and_refuses_what_is_wrong():
    a, weight, mesh = integers(1, 16), integers(24, 16), init_device_mesh(DEVICE, (2,))
    with agg.Workspace(mesh, max_rows=8, k=24) as workspace:
        with FlopCounterMode(display=False) as counter:
            out = agg.matmul_all_reduce(
                *(distribute_tensor(one, mesh, [Shard(1)]) for one in (a, weight)), workspace
            )
        assert (out.placements, counter.get_total_flops()) == ((Replicate(),), 2 * 24 * 8)
        same(out.to_local(), F.linear(a.double(), weight.double()))
        assert agg.matmul_all_reduce(a[:0], weight, workspace).shape == (0, 24)
        for rows, wrong, message in (
            (a, {"residual": integers(2, 24)}, "residual has shape"),
            (a, {"norm_weight": 1.0}, "norm_weight is a float"),
            (a, {"eps": float("nan")}, "eps cannot be nan"),
            (integers(9, 16), {}, "needs max_rows = 10"),
        ):
            with pytest.raises(ValueError, match=message):
                agg.matmul_all_reduce(rows, weight, workspace, **wrong)


CHECKS = (
    the_all_reduce_has_the_results_and_gradients_of_a_whole_block_end,
    both_algorithms_give_every_rank_the_same_bits,
    the_all_reduce_takes_dtensors_or_no_rows_and_refuses_what_is_wrong,
)
