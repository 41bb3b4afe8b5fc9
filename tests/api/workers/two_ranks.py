"""A torchrun worker, of two: the functions, the layers and `agg.symm_mem`, against products of whole tensors."""

import os
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import agg
from agg.api.workspace import by_handle
from agg.config.exchange_layout import State
from agg.config.options import as_stored
from agg.config.problem import Winner, fill_options
from agg.config.shape import Shape
from agg.config.tuning_cache import store_winner
from agg.ops.ag_gemm.rules import AG_GEMM
from tests.api.workers import all_reduce, serving, styled, symm_mem
from tests.api.workers.harness import DEVICE, integers, leaf, own, run_checks, same, warns_once

FP8 = torch.float8_e4m3fn


def open_workspace(group=None, **changes):
    return agg.Workspace(group, **{"max_rows": 32, "k": 16} | changes)


def check_gather(workspace, whole, take, dim=0, widths=(16,), **arguments):
    """`take` cuts this rank's shard from the whole input. Results and gradients are those of the whole layers."""
    x, dtype = leaf(whole), whole.dtype
    weights = [leaf(integers(2 * n, whole.shape[-1], dtype=dtype)) for n in widths]
    biases = [leaf(integers(2 * n, dtype=dtype)) for n in widths]
    grads = [integers(*whole.shape[:-1], 2 * n, dtype=dtype) for n in widths]
    right = [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    torch.autograd.backward(right, grads)
    shard, parts, own_biases = (
        leaf(take(whole)),
        [leaf(own(one)) for one in weights],
        [leaf(own(one)) for one in biases],
    )
    outs = agg.all_gather_matmul(shard, parts, workspace, bias=own_biases, gather_dim=dim, **arguments)
    if arguments.get("return_gathered"):
        outs, gathered = outs
        same(gathered, whole)
    torch.autograd.backward(outs, [own(grad, -1) for grad in grads])
    same(shard.grad, take(x.grad))
    for out, expected in zip(outs, right, strict=True):
        same(out, own(expected, -1))
    for part, full in zip((*parts, *own_biases), (*weights, *biases), strict=True):
        same(part.grad, own(full.grad))


def check_scatter(workspace, whole, dim=0, n=16):
    x, weight, bias = leaf(whole), leaf(integers(n, whole.shape[-1], dtype=whole.dtype)), integers(n)
    right, grad = F.linear(x, weight, bias.to(whole.dtype)), integers(*whole.shape[:-1], n, dtype=whole.dtype)
    right.backward(grad)
    a, part = leaf(own(whole, -1)), leaf(own(weight, 1))
    out = agg.matmul_reduce_scatter(a, part, workspace, bias=bias, scatter_dim=dim)
    out.backward(own(grad, dim))
    same(out, own(right, dim))
    same(a.grad, own(x.grad, -1))
    same(part.grad, own(weight.grad, 1))


def any_dimension_and_several_weights():
    with open_workspace() as workspace:
        check_gather(workspace, integers(3, 4, 16), lambda x: own(x, 1), 1, (8, 24, 8))
        check_gather(workspace, integers(3, 4, 16), lambda x: own(x, 1), -2, (8, 8), return_gathered=True)
        check_scatter(workspace, integers(3, 4, 16), 1)
        shard, weight = leaf(integers(2, 16)), integers(8, 16)
        agg.all_gather_matmul(shard, weight, workspace, return_gathered=True)[1].sum().backward()
        same(shard.grad, torch.full((2, 16), 2, device=DEVICE))


def uneven_or_no_rows():
    rank = dist.get_rank()
    with open_workspace() as workspace:
        for counts in ((4, 0), (3, 4), (4, 4), (4, 3), (0, 0)):
            check_gather(workspace, integers(sum(counts), 16), lambda x, counts=counts: x.split(counts)[rank])
        for rows in (7, 1, 0):
            check_scatter(workspace, integers(rows, 16))


def what_the_kernels_cannot_take():
    with open_workspace() as workspace:
        with warns_once("torch.float32"):
            check_gather(workspace, integers(5, 16, dtype=torch.float32), own)
            check_scatter(workspace, integers(2, 5, 16, dtype=torch.float32), 1)
        with warns_once("has 6 columns"):
            check_gather(workspace, integers(4, 6), own)
            check_scatter(workspace, integers(4, 12))
        with warns_once("gather is along the last"):
            check_gather(workspace, integers(3, 2, 16), lambda x: own(x, -1), -1, return_gathered=True)
        with warns_once("scatter is along the last"):
            check_scatter(workspace, integers(3, 16), -1)
        a, weight = integers(4, 16), integers(16, 16)
        offset = 1 + 7 * dist.get_rank()  # aligned on rank 1 alone
        view = torch.cat([weight.new_zeros(offset), weight.flatten()])[offset:].view(16, 16)
        with warns_once("16 bytes") if dist.get_rank() == 0 else torch.no_grad():
            same(agg.all_gather_matmul(own(a), view, workspace), a @ weight.T)
            same(agg.matmul_reduce_scatter(a, view, workspace), own(2 * a @ weight.T))


def the_gather_for_a_weights_gradient_is_fused():
    with open_workspace() as workspace, patch.object(opened := by_handle(workspace._handle), "gather") as alone:
        check_gather(workspace, integers(2, 4, 16), lambda x: own(x, 1), 1, (8, 16))
        assert not alone.called and opened.buffers.state[State.EPOCH.value] == 3
        x, weight, grad = leaf(integers(8, 16)), leaf(integers(16, 16)), integers(8, 16)
        shard, part, probe = leaf(own(x)), leaf(own(weight)), integers(16, 16)
        compiled = torch.compile(agg.all_gather_matmul, fullgraph=True, backend="aot_eager")
        (right,) = torch.autograd.grad(F.linear(x, weight), weight, grad, create_graph=True)
        same(torch.autograd.grad(compiled(shard, part, workspace), part, own(grad, 1))[0], own(right))
        out = agg.all_gather_matmul(shard, part, workspace)
        (first,) = torch.autograd.grad(out, part, own(grad, 1), create_graph=True)
        same(torch.autograd.grad(first, shard, own(probe))[0], own(torch.autograd.grad(right, x, probe)[0]))


def what_rank_0_has_tuned_to_be_faster_unfused_runs_so_on_all():
    a, weight = integers(6, 16), integers(24, 16)
    with open_workspace() as workspace, patch.dict(os.environ, XDG_CACHE_HOME=f"{sys.argv[1]}/{dist.get_rank()}"):
        problem = by_handle(workspace._handle).buffers.problem(AG_GEMM, Shape(6, 24, 16))
        if dist.get_rank() == 0:
            store_winner(problem, Winner(as_stored(fill_options(problem, {})), [], unfused=True), pytest.fail)
        for options, products in ((None, 1), (None, 1), (agg.KernelOptions(group_m=2), 0)):
            with patch.object(torch, "mm", wraps=torch.mm) as cublas:
                out = agg.all_gather_matmul(own(a), weight, workspace, options=options)
            same(out, a @ weight.T)
            assert cublas.call_count == products


def dtensor_operands():
    mesh = init_device_mesh(DEVICE, (2,))
    with open_workspace(mesh) as workspace:
        wholes = [leaf(one) for one in (integers(2, 3, 16), integers(16, 16), integers(16, 16), integers(16))]
        placements = Shard(1), Shard(0), Shard(1), Replicate()
        x, up, down, bias = spread = [
            distribute_tensor(whole.detach(), mesh, [one]).requires_grad_()
            for whole, one in zip(wholes, placements, strict=True)
        ]
        y, gathered = agg.all_gather_matmul(x, up, workspace, return_gathered=True)
        z = agg.matmul_reduce_scatter(y, down, workspace, bias=bias, scatter_dim=1)
        assert [one.placements for one in (y, gathered, z)] == [(Shard(2),), (Replicate(),), (Shard(1),)]
        right = F.linear(F.linear(*wholes[:2]), *wholes[2:])
        same(z.full_tensor(), right)
        (z.full_tensor() + gathered.to_local()).sum().backward()
        (right + wholes[0]).sum().backward()
        for one, whole, placement in zip(spread, wholes, placements, strict=True):
            assert one.grad.placements == (placement,)
            same(one.grad.full_tensor(), whole.grad)


def fp8_with_a_pending_scale_and_uneven_rows():
    with open_workspace(k=32, dtype=FP8) as workspace:
        a, weights = integers(2, 3, 32), [integers(8, 32), integers(16, 32)]
        pending = funcol.all_reduce(torch.tensor([dist.get_rank() + 1.0], device=DEVICE), "max", dist.group.WORLD)
        scales = [torch.tensor(4.0, device=DEVICE), 2 ** torch.arange(16.0, device=DEVICE)]
        outs, gathered = agg.all_gather_matmul(
            own(a, 1).to(FP8), [one.to(FP8) for one in weights], workspace,
            gather_dim=1, return_gathered=True, scale_a=pending, scale_weight=scales,
        )  # fmt: skip
        same(gathered, a)
        for out, weight, scale in zip(outs, weights, scales, strict=True):
            same(out, 2 * (a @ weight.T) * scale)
        by_row, weight = 2.0 ** integers(2, 3).float(), integers(32, 32)
        out = agg.matmul_reduce_scatter(
            a.to(FP8), weight.to(FP8), workspace, scatter_dim=1, scale_a=by_row, scale_weight=pending
        )
        same(out, own(2 * 2 * (a @ weight.T) * by_row[..., None], 1))


def a_compiled_call_is_made_though_its_result_is_unused():
    rank, first, second, weight = dist.get_rank(), integers(4, 16), integers(4, 16), integers(8, 16)
    with open_workspace() as workspace:

        def twice(first, second):
            unused_on_rank_1 = agg.all_gather_matmul(first, weight, workspace)
            out = agg.all_gather_matmul(second, weight, workspace)
            return (out, unused_on_rank_1) if rank == 0 else (out,)

        for function in (twice, lambda *shards: checkpoint(twice, *shards, use_reentrant=False)):
            outs = torch.compile(function, fullgraph=True, backend="aot_eager")(own(first), own(second))
            for out, whole in zip(outs, (second, first), strict=False):
                same(out, whole @ weight.T)


def flops_are_those_of_the_products():
    with open_workspace() as workspace:
        x, up, gate, down = (leaf(integers(*size)) for size in ((2, 16), (8, 16), (24, 16), (16, 8)))
        forward = 2 * 4 * 16 * (8 + 8 + 24 + 8)
        with FlopCounterMode(display=False) as counter:
            y, others = agg.all_gather_matmul(x, up, workspace), agg.all_gather_matmul(x, [up, gate], workspace)
            total = agg.matmul_reduce_scatter(y, down, workspace).sum() + others[1].sum()
            assert counter.get_total_flops() == forward
            total.backward()
        assert counter.get_total_flops() == 3 * forward


def a_second_thread_is_refused():
    with open_workspace() as workspace:
        a, weight, refusals = integers(4, 16), integers(8, 16), []
        readable = (opened := by_handle(workspace._handle)).readable

        def second():
            with pytest.raises(ValueError, match="Another thread") as refusal:
                agg.all_gather_matmul(own(-a), weight, workspace)
            refusals.append(refusal)

        def in_mid_call(*arguments):
            thread.start()
            thread.join(1)
            return readable(*arguments)

        thread = threading.Thread(target=second)
        with patch.object(opened, "readable", in_mid_call):
            same(agg.all_gather_matmul(own(a), weight, workspace), a @ weight.T)
        thread.join()
        assert refusals
        same(agg.all_gather_matmul(own(-a), weight, workspace), -a @ weight.T)


def whole_layer(in_features, out_features):
    layer = torch.nn.Linear(in_features, out_features, bias=False)
    layer.weight.data = integers(out_features, in_features)
    return layer


def a_checkpoint_gives_each_rank_its_own_share_back():
    wholes = whole_layer(16, 32), whole_layer(32, 16)
    for name, group, parts in (
        ("plain", None, None),
        ("merged", None, (8, 24)),
        ("mesh", init_device_mesh(DEVICE, (2,)), None),
    ):
        with open_workspace(group) as workspace:
            kinds, folder = (agg.ColumnParallelLinear, agg.RowParallelLinear), Path(sys.argv[1], name)
            saved, loaded = (
                torch.nn.Sequential(
                    *(
                        kind.from_linear(one, workspace, parts=parts)
                        for kind, one in zip(kinds, wholes, strict=True)
                    )
                )
                for _ in range(2)
            )
            for layer in loaded:
                layer.reset_parameters()
            dcp.save(saved.state_dict(), checkpoint_id=folder)
            dcp.load(state := loaded.state_dict(), checkpoint_id=folder)
            loaded.load_state_dict(state)
            assert all(map(torch.equal, saved.parameters(), loaded.parameters()))
            full = get_model_state_dict(loaded, options=StateDictOptions(full_state_dict=True))
            for key, whole in zip(("0.weight", "1.weight"), wholes, strict=True):
                same(full[key], whole.weight)


def layers_on_a_mesh_clip_by_the_whole_norm():
    whole, x = whole_layer(16, 16), integers(2, 4, 16)
    with open_workspace(init_device_mesh(DEVICE, (2,))) as workspace:
        layer = agg.ColumnParallelLinear.from_linear(whole, workspace, sequence_dim=1)
        same(out := layer(own(x, 1)), own(right := whole(x), -1))
        out.backward(own(grad := integers(2, 4, 16), -1))
        right.backward(grad)
        norms = [torch.nn.utils.clip_grad_norm_(one.parameters(), 1.0) for one in (layer, whole)]
        torch.testing.assert_close(norms[0].full_tensor(), norms[1])


def each_rank_gets_its_share_of_every_merged_part():
    whole = whole_layer(16, 32)
    with open_workspace() as workspace:
        layer = agg.ColumnParallelLinear.from_linear(whole, workspace, parts=[16, 8, 8])
        same(layer.weight, torch.cat([own(part) for part in whole.weight.split([16, 8, 8])]))
        with warns_once("sequence_dim=1"), torch.no_grad():
            layer(integers(1, 2, 16))
        with warns_once("clip_grad_norm_"):
            torch.compile(layer, fullgraph=True, backend="eager")(integers(2, 16))


run_checks(
    any_dimension_and_several_weights,
    uneven_or_no_rows,
    what_the_kernels_cannot_take,
    the_gather_for_a_weights_gradient_is_fused,
    what_rank_0_has_tuned_to_be_faster_unfused_runs_so_on_all,
    dtensor_operands,
    fp8_with_a_pending_scale_and_uneven_rows,
    a_compiled_call_is_made_though_its_result_is_unused,
    flops_are_those_of_the_products,
    a_second_thread_is_refused,
    a_checkpoint_gives_each_rank_its_own_share_back,
    layers_on_a_mesh_clip_by_the_whole_norm,
    each_rank_gets_its_share_of_every_merged_part,
    *all_reduce.CHECKS,
    *serving.CHECKS,
    *styled.CHECKS,
    *symm_mem.CHECKS,
)
