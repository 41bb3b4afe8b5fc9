"""The public operators: on real ranks, and as PyTorch's own checks see them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import agg
from agg.api import library
from agg.config.option_values import OPTION_NAMES, accepted_values, encode_option
from tests.commands import FEW_SMS, ROOT, run, torchrun
from tests.one_rank import DEVICE, integers


@pytest.mark.slow
def test_on_two_ranks_of_a_subgroup(tmp_path):
    done = run([*torchrun(3), "-m", "tests.api.on_ranks"], tmp_path, GLOO_SOCKET_IFNAME="lo", **FEW_SMS)
    assert (done.returncode, done.stdout.count("passed")) == (0, 2), done.stderr


@pytest.mark.slow
def test_ranks_that_part_ways_get_an_error_or_nan_and_never_a_wrong_number(tmp_path):
    done = run([*torchrun(2), "-m", "tests.api.out_of_step"], tmp_path, GLOO_SOCKET_IFNAME="lo", **FEW_SMS)
    assert (done.returncode, done.stdout.count("passed")) == (0, 2), done.stderr


@pytest.mark.slow
def test_the_examples_output_and_gradients_match_the_whole_block(tmp_path):
    done = run([*torchrun(2), ROOT / "examples" / "llama_mlp.py"], tmp_path, GLOO_SOCKET_IFNAME="lo", **FEW_SMS)
    assert (done.returncode, done.stdout.count("matches")) == (0, 2), done.stdout + done.stderr


@pytest.mark.parametrize("operator", [library.all_gather_matmul, library.matmul_reduce_scatter])
@pytest.mark.parametrize("options", [agg.KernelOptions(), agg.KernelOptions(group_m=2)])
@pytest.mark.slow
def test_they_pass_opcheck(workspace, operator, options):
    a, weight = integers(6, 16).view(3, 2, 16).requires_grad_(), integers(24, 16).requires_grad_()
    results = torch.library.opcheck(operator, (a, weight, workspace._handle, 1, library.encode(options, 90)))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "number, name, value",
    [
        (0, "num_comm_sms", 5), (1, "num_intra_comm_sms", 3), (2, "chunk_kib", 64), (3, "block_m", 64),
        (4, "block_n", 32), (5, "block_k", 128), (6, "group_m", 2), (7, "num_stages", 3), (8, "num_warps", 4),
        (9, "opt_level", 0), (10, "split_tiles", 6), (11, "split_parts", 2), (12, "stage_helpers", 7),
        (13, "rejoin", False), (14, "taper_parts", True), (15, "lockstep", True), (16, "fast_accum", True),
        (21, "flags_in_data", True),
    ],
)  # fmt: skip
def test_an_option_keeps_the_number_that_exported_programs_store(number, name, value):
    options = agg.KernelOptions(**{name: value})
    assert library.encode(options, 90) == [number, int(value)]
    assert library.decode(number, int(value)) == options


def test_the_algorithms_keep_their_numbers_too():
    assert [encode_option("algorithm", name) for name in ("one-shot", "two-shot")] == [(19, 0), (19, 1)]


def test_no_two_options_share_a_number():
    assert len({encode_option(name, accepted_values(name)[0])[0] for name in OPTION_NAMES}) == len(OPTION_NAMES)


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
        (agg.all_gather_matmul, integers(4, 16), integers(16, 24), "Pass weight.T"),
        (agg.all_gather_matmul, integers(4, 16)[0], integers(8, 16), "two or more dimensions"),
        (agg.all_gather_matmul, integers(4, 16), [[1]], "weight is a list"),
        (agg.matmul_reduce_scatter, integers(17, 8), integers(16, 8), "max_rows = 16"),
        (agg.matmul_reduce_scatter, integers(4, 8), integers(32, 8), "weight has 32 rows"),
        (agg.matmul_reduce_scatter, integers(4, 8), integers(16, 8, torch.float16), "weight is torch.float16"),
    ],
)
def test_a_wrong_operand_is_refused_by_name(workspace, operator, a, weight, said):
    with pytest.raises(ValueError, match=said):
        operator(a, weight, workspace)


@pytest.mark.parametrize("operator", [agg.all_gather_matmul, agg.matmul_reduce_scatter])
@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(
    ("a", "weight", "said"),
    [
        (integers(4, 16), integers(12, 16), "weight has 12 rows"),
        (integers(4, 12), integers(16, 12), "12 columns"),
        (integers(4, 16, torch.float32), integers(16, 16, torch.float32), "torch.float32"),
        (integers(4, 16), integers(1, 257).flatten()[1:].view(16, 16), "multiple of 16 bytes"),
        (integers(4, 16), integers(16, 32)[:, :16], "neither contiguous"),
    ],
)
def test_what_the_kernels_cannot_take_warns_once_or_is_refused(workspace, operator, recorded, a, weight, said):
    a = a.clone().requires_grad_(recorded)
    with pytest.warns(UserWarning, match=said) as caught:
        for _ in range(2):
            assert torch.equal(operator(a, weight, workspace), a @ weight.T)
    assert len(caught) == 1
    with pytest.raises(ValueError, match=f"{said}.*strict=True"):
        operator(a, weight, workspace, strict=True)


@pytest.mark.slow
def test_a_compiled_call_says_that_it_is_unfused(workspace):
    a, weight = integers(4, 16, torch.float32), integers(16, 16, torch.float32)
    compiled = torch.compile(
        lambda: agg.all_gather_matmul(a, weight, workspace), fullgraph=True, backend="aot_eager"
    )
    with pytest.warns(UserWarning, match="run unfused"):
        assert torch.equal(compiled(), a @ weight.T)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"gather_dim": 2}, "gather_dim cannot be 2"),
        ({"gather_dim": None}, "gather_dim cannot be None"),
        ({"bias": integers(1, 8)}, r"bias has shape \(1, 8\)"),
        ({"bias": 1.0}, "bias is a float"),
        ({"weight": []}, "empty list"),
        ({"weight": [integers(8, 16)] * 2, "bias": integers(1, 8)[0]}, "bias does not match the 2 weights"),
        ({"scale_a": torch.ones(())}, "go together"),
        ({"options": {}}, "options is a dict"),
    ],
)
def test_a_wrong_argument_is_refused_by_name_on_a_known_shape_too(workspace, change, said):
    arguments = {"a_shard": integers(4, 16), "weight": integers(8, 16), "workspace": workspace}
    agg.all_gather_matmul(**arguments)
    with pytest.raises(ValueError, match=said):
        agg.all_gather_matmul(**arguments | change)


@pytest.mark.gpu
def test_calls_on_two_streams_take_turns(workspace):
    inputs, weight, outs = [integers(16, 16) for _ in range(40)], integers(16, 16), []
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for call, a in enumerate(inputs):
        with torch.cuda.stream(streams[call % 2]):
            outs.append(agg.all_gather_matmul(a, weight, workspace))
    torch.cuda.synchronize()
    assert all(torch.equal(out, a @ weight.T) for out, a in zip(outs, inputs, strict=True))


@pytest.mark.parametrize("scale", [1.0, [1.0]])
def test_a_scale_that_is_no_tensor_is_refused_by_name(workspace, scale):
    with pytest.raises(ValueError, match=r"scale_a is a (float|list)"):
        agg.all_gather_matmul(integers(4, 16), integers(8, 16), workspace, scale_a=scale, scale_weight=scale)


@pytest.mark.parametrize("operator", [agg.all_gather_matmul, agg.matmul_reduce_scatter])
@pytest.mark.parametrize(
    "view",
    [
        lambda: integers(1, 65).flatten()[1:].view(4, 16),
        lambda: integers(1, 40)[:, :16],
        lambda: integers(16, 1).T,
        lambda: integers(1, 16).expand(3, 16),
    ],
    ids=["unaligned", "one sliced row", "one transposed row", "expanded"],
)
def test_the_input_may_be_any_view(workspace, operator, view):
    a, weight = view(), integers(16, 16)
    assert torch.equal(operator(a, weight, workspace).double(), a.double() @ weight.double().T)


@pytest.mark.gpu
def test_they_run_on_a_thread_that_has_made_no_cuda_call(workspace):
    a, weight = integers(8, 16), integers(16, 16)
    expected = agg.all_gather_matmul(a, weight, workspace).cpu()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(agg.all_gather_matmul, a, weight, workspace).result().cpu(), expected)


@pytest.mark.parametrize(
    ("a_shape", "weight_shape", "wrong"),
    [
        ((4, 4, 1), (1, 16), None),
        ((4, 4), (16, 1), None),
        ((16,), (), None),
        ((1, 16), (16,), "scale_a"),
        ((2, 8, 1), (16,), "scale_a"),
        ((), (4, 4), "scale_weight"),
    ],
)
def test_scales_are_taken_by_their_shape_and_not_their_count(alone, few_sms, a_shape, weight_shape, wrong):
    a, weight = (integers(16, 16).to(torch.float8_e4m3fn) for _ in range(2))
    two = torch.tensor(2.0, device=DEVICE)
    scales = {"scale_a": two.expand(a_shape), "scale_weight": two.expand(weight_shape)}
    refusal = pytest.raises(ValueError, match=f"{wrong} has shape") if wrong else nullcontext()
    with agg.Workspace(max_rows=16, k=16, dtype=a.dtype, device=DEVICE) as workspace, refusal:
        out = agg.all_gather_matmul(a.view(4, 4, 16), weight, workspace, **scales)
        assert torch.equal(out.view(16, 16).double(), 4 * a.double() @ weight.double().T)
