"""A torchrun worker, of two, written against release b3718b9. What it calls and how must never change."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import agg

# In the order of their numbers, which exported programs store.
OPTIONS = {
    **{"num_comm_sms": 5, "num_intra_comm_sms": 3, "chunk_kib": 7, "block_m": 64, "block_n": 32, "block_k": 16},
    **{"group_m": 9, "num_stages": 6, "num_warps": 4, "opt_level": 1, "split_tiles": 0, "split_parts": 2},
    **{"stage_helpers": 10, "rejoin": False, "taper_parts": False, "lockstep": False, "fast_accum": False},
}

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
a, weight = (torch.randint(-1, 2, (rows, 16)).bfloat16() for rows in (4, 16))
shard, product = a.chunk(2)[rank], a.double() @ weight.double().T
whole = torch.nn.Linear(16, 16, bias=False, dtype=torch.bfloat16)
whole.weight.data = (torch.arange(256) % 7 - 3).view(16, 16).bfloat16()


def same(got, expected):
    assert got.dtype == torch.bfloat16 and torch.equal(got, expected.bfloat16())


def functions(workspace):
    options = agg.KernelOptions(**OPTIONS | {"num_stages": agg.ByTarget(sm_80=3, default=2)})
    same(agg.all_gather_matmul(a_shard=shard, weight=weight, workspace=workspace, options=options), product)
    summed = agg.matmul_reduce_scatter(a=a, weight=weight, workspace=workspace, options=None)
    same(summed, 2 * product.chunk(2)[rank])


def layers(workspace):
    """The ranks' files in the folder that is named hold the parts of `whole`."""
    first = agg.ColumnParallelLinear(in_features=16, out_features=16, workspace=workspace, options=None)
    block = torch.nn.Sequential(first, agg.RowParallelLinear(16, 16, workspace, options=agg.KernelOptions()))
    first.reset_parameters()
    assert (first.in_features, first.out_features, first.workspace) == (16, 16, workspace)
    block.load_state_dict(torch.load(Path(sys.argv[1], f"layers-rank{rank}.pt")))
    for dim, layer in enumerate(block):
        converted = type(layer).from_linear(linear=whole, workspace=workspace, options=None)
        same(converted.weight, whole.weight.chunk(2, dim)[rank])
        same(layer.weight, whole.weight.chunk(2, dim)[rank])
    # Sparse rows keep every sum exact in bf16.
    x = torch.eye(4, 16).bfloat16()
    out = block(x.chunk(2)[rank])
    same(out, whole(whole(x)).chunk(2)[rank])
    out.sum().backward()
    whole(whole(x).detach()).sum().backward()
    same(block[1].weight.grad, whole.weight.grad.chunk(2, 1)[rank])


def exported_operators(workspace):
    ops, peers = torch.ops.agg, {"handle": workspace._handle, "world": 2}
    for switch in ("rejoin", "taper_parts", "lockstep"):
        options = OPTIONS | {switch: True}
        code = [int(part) for pair in enumerate(options.values()) for part in pair]
        make = agg.KernelOptions.__init__
        with mock.patch.object(agg.KernelOptions, "__init__", autospec=True, side_effect=make) as made:
            same(ops.all_gather_matmul(shard, weight, *peers.values(), code), product)
        assert agg.KernelOptions(**options) in [call.args[0] for call in made.call_args_list]
    same(ops.matmul_reduce_scatter(a=a, weight=weight, **peers, options=[0, 3]), 2 * product.chunk(2)[rank])
    same(ops.times_gathered(left=a, shard=shard, **peers), a.double().T @ a.double())
    grad_a, grad_weight = ops.scatter_gradients(grad=shard, a=a, weight=weight, handle=workspace._handle)
    same(grad_a, a.double() @ weight.double())
    same(grad_weight, a.double().T @ a.double())


def fp8():
    workspace = agg.Workspace(max_rows=4, k=16, dtype=torch.float8_e4m3fn, device=torch.device("cpu"))
    operands = shard.to(workspace.dtype), weight.to(workspace.dtype)
    scales = {"scale_a": torch.tensor(2.0), "scale_weight": torch.full((16,), 4.0)}
    same(agg.all_gather_matmul(*operands, workspace, **scales), 8 * product)
    same(torch.ops.agg.all_gather_matmul(*operands, workspace._handle, 2, [16, 1], *scales.values()), 8 * product)
    workspace.close()


def a_peer_that_stays_away():
    workspace = agg.Workspace(None, max_rows=4, k=16, device="cpu", timeout=4)
    agg.all_gather_matmul(shard, weight, workspace)
    if rank == 0:
        with pytest.raises(agg.PeerTimeout):
            agg.all_gather_matmul(shard, weight, workspace)
            workspace.check()
    dist.barrier()


sizes = {"max_rows": 4, "k": 16, "n": 16, "dtype": torch.bfloat16}
with agg.Workspace(group=dist.group.WORLD, **sizes, device="cpu", timeout=120.0) as workspace:
    assert {name: getattr(workspace, name) for name in sizes} == sizes
    assert (workspace.rank, workspace.world_size, workspace.device) == (rank, 2, torch.device("cpu"))
    functions(workspace)
    layers(workspace)
    exported_operators(workspace)
    workspace.check()
fp8()
a_peer_that_stays_away()
dist.destroy_process_group()
print("passed")
