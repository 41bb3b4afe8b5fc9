"""A torchrun worker that holds the public operators to float64 products, on a group that is not the world."""

import sys
import warnings
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import agg
from agg.api.workspace import by_handle

warnings.simplefilter("error", UserWarning)
dist.init_process_group("gloo")
group = dist.new_group([1, 2])
if dist.get_rank() == 0:
    dist.destroy_process_group()
    sys.exit()
rank, device = dist.get_rank(group), "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def integers(*size):
    """The same on both ranks."""
    return torch.randint(-1, 2, size).to(device, torch.bfloat16)


def same(got, expected):
    assert got.shape == expected.shape and torch.equal(got.double(), expected)


with pytest.raises(ValueError, match="max_rows is 8 on rank 0 and 10 on rank 1"):
    agg.Workspace(group, max_rows=8 + 2 * rank, k=8)
with pytest.raises(ValueError, match="k cannot be 63"):  # on both ranks, whose next attempts then pair up
    agg.Workspace(group, max_rows=8, k=64 - rank)

with agg.Workspace(group, max_rows=24, k=16, n=40) as workspace:
    for rows in (4, 1):
        a, weights = integers(2 * rows, 3, 16), integers(2, 16, 24).mT
        same(
            agg.all_gather_matmul(a.chunk(2)[rank], weights[rank], workspace), a.double() @ weights[rank].double().T
        )
    a, weights = integers(2, 6, 2, 24), integers(2, 40, 24)
    total = torch.einsum("rsbk,rnk->sbn", a.double(), weights.double())
    options = agg.KernelOptions(num_comm_sms=agg.ByTarget(default=3), rejoin=False)
    compiled = torch.compile(
        lambda a, weight: agg.matmul_reduce_scatter(a, weight, workspace, options=options) + 0,
        fullgraph=True,
        backend="aot_eager",
    )
    same(compiled(a[rank], weights[rank]), total.chunk(2)[rank])
    assert by_handle(workspace._handle).buffers.launched().comm_ctas == 3
    with pytest.raises(ValueError, match="M is 4 on rank 0 and 6 on rank 1"):
        agg.matmul_reduce_scatter(integers(4 + 2 * rank, 24), weights[rank], workspace)
    with pytest.raises(ValueError, match=r"Rank 0 gathers \(2, 1, 16\) along dimension 0, and rank 1 \(2, 2, 16\)"):
        agg.all_gather_matmul(integers(2, 1 + rank, 16), integers(8, 16), workspace)
    with pytest.raises(ValueError, match="N is 8 on rank 0 and 16 on rank 1"):
        agg.all_gather_matmul(integers(2, 16), integers(8 + 8 * rank, 16), workspace)

    torch.manual_seed(0)
    parts = [None, None]
    dist.all_gather_object(parts, agg.ColumnParallelLinear(16, 16, workspace).weight.detach().cpu(), group)
    assert not torch.equal(*parts), "ranks with one seed must not start from the same weights"

short_of_memory = patch.object(torch, "empty", side_effect=torch.OutOfMemoryError) if rank else nullcontext()
with short_of_memory, pytest.raises(torch.OutOfMemoryError, match=r"Rank 1 ran out of memory.*max_rows"):
    agg.Workspace(group, max_rows=8, k=8)

torch.manual_seed(1)
with agg.Workspace(group, max_rows=6, k=32, dtype=torch.float8_e4m3fn) as workspace:
    a, weight = (integers(rows, 32).to(torch.float8_e4m3fn) for rows in (6, 8))
    scale_a, scale_weight = torch.tensor(rank + 1.0, device=device), 2 ** torch.arange(8.0, device=device)
    out = agg.all_gather_matmul(a.chunk(2)[rank], weight, workspace, scale_a=scale_a, scale_weight=scale_weight)
    by_rank = torch.tensor([1, 1, 1, 2, 2, 2], device=device)[:, None]
    same(out, a.double() @ weight.double().T * by_rank * scale_weight)

workspace = agg.Workspace(group, max_rows=2, k=8, timeout=2)
a, weight = integers(1, 8), integers(8, 8)
agg.all_gather_matmul(a, weight, workspace)
if rank == 0:
    out = agg.all_gather_matmul(a, weight, workspace)
    with pytest.raises(agg.PeerTimeout, match="waiting for rank 1"):
        workspace.check()
    assert out[1].isnan().all()
dist.barrier(group)
dist.destroy_process_group()
print("passed")
