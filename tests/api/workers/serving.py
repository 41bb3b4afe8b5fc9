"""Checks of what a server needs, on two ranks."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import agg
from agg.comm.bootstrap import Bootstrap
from tests.api.workers.harness import DEVICE, integers, own, same


@contextmanager
def nothing_new():
    """No hosts meet, and no kernel's arguments are made."""
    unwanted = {"side_effect": AssertionError}
    with (
        patch.object(Bootstrap, "exchange", **unwanted),
        patch("agg.kernels.launch.KernelCall.__init__", **unwanted),
    ):
        yield


def after_a_warm_up_new_token_counts_and_weights_prepare_nothing():
    with agg.Workspace(max_rows=10, k=16) as workspace:
        with pytest.raises(ValueError, match="N is 8 on rank 0 and 24 on rank 1"):
            workspace.warm_up([integers(24, 16)[: 8 + 16 * dist.get_rank()]])
        workspace.warm_up([integers(8, 16), integers(16, 8)])
        up, down = integers(16, 16), integers(16, 16)
        own_up, own_down = own(up), own(down, 1).contiguous()
        with nothing_new():
            # The first takes one shot, and the second two.
            for rows in (2, 10):
                x = integers(rows, 16)
                same(y := agg.all_gather_matmul(own(x), own_up, workspace), own(whole := F.linear(x, up), 1))
                same(agg.matmul_all_reduce(y[1:], own_down, workspace), F.linear(whole, down)[1:])
                same(agg.matmul_reduce_scatter(y, own_down, workspace), own(F.linear(whole, down)))


def the_copy_engine_serves_a_warm_call_and_one_that_is_not():
    options = agg.KernelOptions(mechanism="copy-engine")
    with agg.Workspace(max_rows=4, k=16, max_sms=2) as workspace:
        workspace.warm_up([integers(8, 16)], options=options)
        for rows, n, context in ((4, 8, nothing_new), (2, 16, nullcontext)):
            x, weight = integers(rows, 16), integers(n, 16)
            with context():
                same(agg.all_gather_matmul(own(x), weight, workspace, options=options), F.linear(x, weight))


def a_batch_invariant_row_has_the_same_bits_on_either_rank_and_in_any_batch():
    options, rank = agg.KernelOptions(batch_invariant=True), dist.get_rank()
    x, weight = (torch.randn(2, *size)[rank].to(DEVICE, torch.bfloat16) for size in ((6, 264), (16, 264)))
    with agg.Workspace(max_rows=12, k=16) as workspace:
        extras = {"norm_weight": torch.ones_like(weight[:, 0]), "options": options}
        batch, _ = agg.matmul_all_reduce(x, weight, workspace, **extras)
        same(agg.matmul_all_reduce(x[5:], weight, workspace, **extras)[0], batch[5:])


CHECKS = (
    after_a_warm_up_new_token_counts_and_weights_prepare_nothing,
    the_copy_engine_serves_a_warm_call_and_one_that_is_not,
    a_batch_invariant_row_has_the_same_bits_on_either_rank_and_in_any_batch,
)
