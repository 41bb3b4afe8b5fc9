"""The public operators: on real ranks, and as PyTorch's own checks see them."""

from dataclasses import replace

import pytest
import torch

import agg
from agg.api import library
from agg.errors import BadInput
from agg.fabric.users import count_nodes
from agg.kernels.instructions import INTERPRETED
from tests.commands import ROOT, run, torchrun
from tests.one_rank import DEVICE, integers


def test_on_two_ranks_of_a_subgroup(tmp_path):
    done = run([*torchrun(3), "-m", "tests.api.on_ranks"], tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert (done.returncode, done.stdout.count("passed")) == (0, 2), done.stderr


def test_the_examples_output_and_gradients_match_the_whole_block(tmp_path):
    done = run([*torchrun(2), ROOT / "examples" / "llama_mlp.py"], tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert (done.returncode, done.stdout.count("matches")) == (0, 2), done.stdout + done.stderr


@pytest.fixture
def workspace(alone):
    with agg.Workspace(max_rows=16, k=16, n=24, device=DEVICE) as workspace:
        if INTERPRETED:  # few CTAs interpret quickly
            workspace._buffers.fabric.spec = replace(workspace._buffers.fabric.spec, sm_count=4)
        yield workspace


@pytest.mark.parametrize("operator", [library.all_gather_matmul, library.matmul_reduce_scatter])
@pytest.mark.parametrize("options", [agg.KernelOptions(), agg.KernelOptions(group_m=2)])
def test_they_pass_opcheck(workspace, operator, options):
    a, weight = integers(6, 16).view(3, 2, 16).requires_grad_(), integers(24, 16).requires_grad_()
    results = torch.library.opcheck(operator, (a, weight, workspace._handle, 1, library.encode(options, 90)))
    assert set(results.values()) == {"SUCCESS"}


def test_a_compiled_block_has_the_gradients_of_the_plain_one(workspace):
    layers = [
        torch.nn.Linear(*size, bias=False, device=DEVICE, dtype=torch.bfloat16) for size in ((16, 8), (8, 16))
    ]
    for layer in layers:
        layer.weight.data = integers(*layer.weight.shape)
    kinds = (agg.ColumnParallelLinear, agg.RowParallelLinear)
    ours = torch.nn.Sequential(
        *(kind.from_linear(layer, workspace) for kind, layer in zip(kinds, layers, strict=True))
    )
    found = []
    for block in (torch.compile(ours, fullgraph=True, backend="aot_eager"), torch.nn.Sequential(*layers)):
        x = torch.eye(4, 16, device=DEVICE, dtype=torch.bfloat16).requires_grad_()
        y = block(x)
        found.append([y, *torch.autograd.grad(y.sum(), [x, *block.parameters()])])
    assert all(map(torch.equal, *found))


@pytest.mark.gpu
def test_they_replay_in_a_cuda_graph(workspace):
    a, first, second = integers(8, 16), integers(24, 16), integers(16, 24)

    def block():
        return agg.matmul_reduce_scatter(agg.all_gather_matmul(a, first, workspace), second, workspace)

    block()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = block()
    for _ in range(3):
        a.copy_(integers(8, 16))
        graph.replay()
        assert torch.equal(out.double(), a.double() @ first.double().T @ second.double().T)


@pytest.mark.parametrize(
    ("operator", "a", "weight", "said"),
    [
        (agg.all_gather_matmul, integers(4, 16, torch.float16), integers(8, 16), "shard is torch.float16"),
        (agg.all_gather_matmul, integers(4, 16), integers(8, 16).to("meta"), "weight is torch.bfloat16 on meta"),
        (agg.all_gather_matmul, integers(17, 16), integers(8, 16), "17 rows, and the workspace holds 16"),
        (agg.all_gather_matmul, integers(4, 32), integers(8, 32), "32 columns, and the workspace is for 16 or 24"),
        (agg.all_gather_matmul, integers(4, 16), integers(8, 24), r"weight has shape \(8, 24\)"),
        (agg.all_gather_matmul, integers(4, 16)[0], integers(8, 16), "two or more dimensions"),
        (agg.all_gather_matmul, integers(4, 16), [[1]], "weight is a list"),
        (agg.matmul_reduce_scatter, integers(17, 8), integers(16, 8), "max_rows = 16"),
        (agg.matmul_reduce_scatter, integers(4, 8), integers(32, 8), "weight has 32 rows"),
        (agg.matmul_reduce_scatter, integers(4, 12), integers(16, 12), "16-byte rows"),
        (agg.matmul_reduce_scatter, integers(4, 8), integers(16, 8, torch.float16), "weight is torch.float16"),
    ],
)
def test_a_wrong_operand_is_refused_by_name(workspace, operator, a, weight, said):
    with pytest.raises(ValueError, match=said):
        operator(a, weight, workspace)


@pytest.mark.parametrize("operator", [agg.all_gather_matmul, agg.matmul_reduce_scatter])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_closed_workspace_is_refused(workspace, operator, recorded):
    workspace.close()
    with pytest.raises(ValueError, match="workspace is closed"):
        operator(integers(4, 16).requires_grad_(recorded), integers(16, 16), workspace)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"max_rows": 0}, "max_rows"),
        ({"k": 12}, "k cannot be 12"),
        ({"n": "8"}, "n cannot"),
        ({"dtype": torch.float32}, "float32"),
        ({"timeout": 0}, "timeout"),
        ({"device": "meta"}, "device"),
    ],
)
def test_a_bad_workspace_is_refused_by_name(alone, change, said):
    with pytest.raises(ValueError, match=said):
        agg.Workspace(**{"max_rows": 8, "k": 8} | change)


def test_a_workspace_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        agg.Workspace(max_rows=8, k=8)


def test_a_groups_nodes_follow_from_its_ranks_machines():
    assert [count_nodes(list(machines)) for machines in ("aaaa", "aabb", "abcd")] == [1, 2, 4]
    for machines in ("abab", "aaab"):
        with pytest.raises(BadInput, match="node by node"):
            count_nodes(list(machines))
