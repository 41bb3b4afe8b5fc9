"""A torchrun worker, of two, whose ranks part ways on shapes that both have used before."""

import pytest
import torch
import torch.distributed as dist

import agg

dist.init_process_group("gloo")
rank, device = dist.get_rank(), "cuda" if torch.cuda.is_available() else "cpu"
agg.Workspace(max_rows=2, k=8)  # so that NVSHMEM need not start within the others' short timeout


def ones(rows, dtype=torch.bfloat16):
    return torch.ones(rows, 8, dtype=dtype, device=device)


def used_workspace(operator):
    workspace = agg.Workspace(max_rows=8, k=8, timeout=4)
    for rows in (2, 4):
        operator(ones(rows), ones(8), workspace)
    workspace.check()
    return workspace


def launches_alone(call, workspace):
    """Rank 0 goes first, so it cannot know."""
    assert call().isnan().any()
    dist.barrier()
    with pytest.raises(agg.PeerTimeout, match="rank 1"):
        workspace.check()


def stays_refused(call, workspace):
    for attempt in (call, workspace.check, workspace.close):
        with pytest.raises(ValueError, match="Ranks 1 and 0 differ in their calls"):
            attempt()


def other_shapes(operator):
    workspace = used_workspace(operator)
    if rank == 0:
        launches_alone(lambda: operator(ones(2), ones(8), workspace), workspace)
    else:
        dist.barrier()
        stays_refused(lambda: operator(ones(4), ones(8), workspace), workspace)


def other_rows_after_equal_ones():
    workspace = used_workspace(agg.all_gather_matmul)
    if rank == 0:
        assert agg.all_gather_matmul(ones(4), ones(8), workspace).isnan().any()
    dist.barrier()
    if rank == 1:
        with pytest.raises(ValueError, match=r"3 rows of 8, and there all_gather_matmul on 4 rows.*DTensor"):
            agg.all_gather_matmul(ones(3), ones(8), workspace)
    dist.barrier()
    if rank == 0:
        with pytest.raises(agg.PeerTimeout, match="4 rows of 8, and there all_gather_matmul on 3 rows"):
            workspace.check()


def refused_on_one_rank(operator):
    workspace = used_workspace(operator)
    with pytest.raises(ValueError, match="float32"):
        operator(ones(2, torch.float32), ones(8), workspace)
    assert operator(ones(2), ones(8), workspace).isfinite().all(), "a call that all refuse does no harm"
    if rank == 0:
        launches_alone(lambda: operator(ones(2), ones(8), workspace), workspace)
    else:
        dist.barrier()
        with pytest.raises(ValueError, match="float32"):
            operator(ones(2, torch.float32), ones(8), workspace)
        stays_refused(lambda: operator(ones(2), ones(8), workspace), workspace)


def backward_on_one_rank(operator):
    workspace, weight = used_workspace(operator), ones(8).requires_grad_()
    total = operator(ones(2), weight, workspace).sum()
    torch.autograd.grad(total, weight, retain_graph=True)
    if rank == 0:
        launches_alone(lambda: torch.autograd.grad(total, weight)[0], workspace)
    else:
        dist.barrier()


other_shapes(agg.all_gather_matmul)
other_shapes(agg.matmul_reduce_scatter)
other_rows_after_equal_ones()
refused_on_one_rank(agg.all_gather_matmul)
backward_on_one_rank(agg.all_gather_matmul)
dist.destroy_process_group()
print("passed")
