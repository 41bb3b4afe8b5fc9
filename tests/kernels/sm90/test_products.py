"""Gluon has no interpreter, so these need a Hopper GPU."""

import pytest
import torch

from agg.config.problem import fill_options
from agg.config.shape import Shape
from agg.errors import KernelTimeout
from agg.ops.ag_gemm.launch import all_gather_gemm, all_gather_gemm_call
from agg.ops.ag_gemm.rules import AG_GEMM
from agg.ops.gemm_rs.launch import gemm_reduce_scatter
from agg.ops.gemm_rs.rules import GEMM_RS
from agg.ops.operands import Scales
from tests.one_rank import (
    DEVICE,
    SPEC,
    integers,
    make_workspace,
    offer,
    poison,
    scatter_workspace,
    set_epoch,
    silence,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(SPEC.arch != 90, reason="needs sm_90")]
FP8 = torch.float8_e4m3fn
LARGE, SMALL = {"block_m": 128, "block_n": 256}, {"block_m": 64, "block_n": 32}
# World, rank, rows per rank, N and K: one row, tiles that span shards, shards with an extra block, many ranks.
SHAPES = [
    (8, 7, 1, 8, 8),
    (8, 3, 3, 264, 5000),
    (8, 3, 625, 1096, 1208),
    (8, 0, 256, 2560, 512),
    (64, 5, 10, 264, 520),
]
OTHER_WORLDS = [(1, 0, 200, 264, 520), (2, 1, 300, 264, 520), (3, 1, 333, 520, 72)]
OPTIONS = [
    LARGE,
    SMALL,
    LARGE | {"group_m": 256},
    LARGE | {"num_comm_sms": 9},
    LARGE | {"num_comm_sms": 1, "rejoin": False, "group_m": 3},
]
COPIED = [LARGE | {"mechanism": "copy-engine"}, SMALL | {"mechanism": "copy-engine", "chunk_kib": 8}]


def chosen(workspace, operator, shape, options):
    return fill_options(workspace.problem(operator, Shape(*shape)), {"backend": "sm90", **options})


def gathered_product(workspace, a, weight, options, scales=None):
    out = torch.full((len(a), len(weight)), torch.nan, dtype=workspace.out_dtype, device=DEVICE)
    options = chosen(workspace, AG_GEMM, (*out.shape, a.shape[1]), options)
    shard = offer(workspace, a)
    if scales:
        workspace.fabric.emulate_peers(workspace.buffer, scales[0].expand(len(a), 1).contiguous(), a.nbytes)
        own = scales[0].chunk(workspace.fabric.world)[workspace.fabric.rank] if len(scales[0]) > 1 else scales[0]
        scales = Scales(own, scales[1])
    all_gather_gemm(shard, weight, out, workspace, options, scales)
    return out


def scattered_product(workspace, a, weight, options, scales=None):
    out = torch.full((len(a) // workspace.fabric.world, len(weight)), torch.nan, device=DEVICE).to(
        workspace.out_dtype
    )
    options = chosen(workspace, GEMM_RS, (len(a), *weight.shape), options)
    poison(workspace)
    gemm_reduce_scatter(a, weight, out, workspace, options, scales and Scales(*scales))
    return out


def assert_gathers(workspace, m, n, options, layout=lambda weight: weight):
    a, weight = integers(m, workspace.k, workspace.dtype), integers(n, workspace.k, workspace.dtype)
    out = gathered_product(workspace, a, layout(weight), options)
    workspace.fabric.synchronize()
    assert torch.equal(workspace.gathered(m), a)
    assert torch.equal(out.double(), a.double() @ weight.double().T)


def assert_scatters(workspace, m, k, options, layout=lambda weight: weight):
    """An emulated peer's partial sums for this rank are this rank's for that peer."""
    a, weight = integers(m, k, workspace.dtype), integers(workspace.k, k, workspace.dtype)
    out = scattered_product(workspace, a, layout(weight), options)
    workspace.fabric.synchronize()
    right = sum((a.double() @ weight.double().T).chunk(workspace.fabric.world))
    assert torch.equal(out, right.to(out.dtype))


@pytest.mark.parametrize("options", OPTIONS + COPIED)
def test_ag_gemm_is_exact_on_ragged_shapes_with_the_split_that_was_asked_for(options):
    for world, rank, rows, n, k in SHAPES + OTHER_WORLDS:
        workspace = make_workspace(world, rows, k, rank=rank)
        for _ in range(3):
            assert_gathers(workspace, world * rows, n, options)
        assert workspace.launched().comm_ctas == options.get("num_comm_sms", 0)


@pytest.mark.parametrize(
    ("options", "shapes"),
    [*((options, SHAPES) for options in OPTIONS), *((LARGE, [shape]) for shape in OTHER_WORLDS)],
)
def test_gemm_rs_is_exact_on_ragged_shapes_with_the_split_that_was_asked_for(options, shapes):
    for world, rank, rows, n, k in shapes:
        workspace = scatter_workspace(world, rows, n, rank=rank)
        for _ in range(3):
            assert_scatters(workspace, world * rows, k, options)
        assert workspace.launched().comm_ctas == options.get("num_comm_sms", 0)


@pytest.mark.parametrize("tile", [LARGE, SMALL | {"split_tiles": 3, "split_parts": 2}])
def test_ag_gemm_spans_nodes_beside_the_portable_gather(tile):
    for world, nodes, rank, rows, k in (
        (4, 2, 3, 1, 8),
        (6, 3, 4, 27, 72),
        (3, 3, 1, 65, 16),
        (8, 2, 5, 300, 1208),
    ):
        workspace = make_workspace(world, rows, k, rank=rank, nodes=nodes)
        for _ in range(3):
            assert_gathers(workspace, world * rows, 264, tile | {"num_comm_sms": 3, "num_intra_comm_sms": 2})
        launched = workspace.launched()
        assert (launched.intra_ctas, launched.inter_ctas, launched.compute_ctas) == (2, 1, SPEC.sm_count - 3)
        assert workspace.put_bytes() == (nodes - 1) * rows * k * 2


def test_between_nodes_a_late_neighbour_is_named_and_its_rows_are_poisoned():
    workspace = silence(make_workspace(4, 64, 16, rank=2, nodes=2, timeout_s=0.01), 1)
    out = gathered_product(workspace, integers(256, 16), integers(8, 16), SMALL)
    with pytest.raises(KernelTimeout, match="rank 3 to offer its shard"):
        workspace.fabric.synchronize()
    assert out[192:].isnan().all() and not out[128:192].isnan().any()


@pytest.mark.parametrize("tile", [LARGE, SMALL])
def test_split_tiles_are_exact_and_repeat_bit_for_bit(tile):
    workspace = make_workspace(8, 40, 2056, rank=2)
    a, weight = (torch.randn(rows, 2056, device=DEVICE).bfloat16() for rows in (320, 520))
    for tiles, parts in ((1, 2), (5, 3), (7, 16)):
        options = tile | {"split_tiles": tiles, "split_parts": parts}
        assert_gathers(workspace, 320, 520, options)
        first, *others = (gathered_product(workspace, a, weight, options) for _ in range(5))
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("check", [assert_gathers, assert_scatters])
def test_fp16_and_a_transposed_weight_behind_a_slow_link(check):
    workspace = scatter_workspace(8, 125, 520, torch.float16, link="5GB/s", latency_us=20)
    check(workspace, 1000, 264, LARGE, lambda weight: weight.T.contiguous().T)


@pytest.mark.parametrize("per_row", [True, False])
@pytest.mark.parametrize(
    ("product", "options"),
    [(gathered_product, LARGE), (gathered_product, SMALL | {"split_tiles": 3, "split_parts": 2}),
     (gathered_product, LARGE | {"fast_accum": True}), (scattered_product, {"block_m": 128, "block_n": 128})],
)  # fmt: skip
def test_fp8_is_scaled(product, options, per_row):
    """Powers of two, which keep the product exact."""
    (m, n, k), scatters = (1000, 528, 2064), product is scattered_product
    workspace = scatter_workspace(8, 125, n, FP8, rank=2) if scatters else make_workspace(8, 125, k, FP8, rank=2)
    a, weight = integers(m, k, FP8), integers(n, k, FP8)
    scales = [2.0 ** torch.randint(-2, 3, (rows if per_row else 1, 1), device=DEVICE) for rows in (m, n)]
    right = a.double() @ weight.double().T * scales[0] * scales[1].T
    right = sum(right.chunk(8)) if scatters else right
    assert torch.equal(product(workspace, a, weight, options, scales), right.bfloat16())


@pytest.mark.parametrize("epoch", [2**31 - 3, -3])
def test_the_operators_and_back_ends_take_turns_while_the_epoch_wraps(epoch):
    workspace = scatter_workspace(8, 70, 520)
    set_epoch(workspace, epoch)
    for call in range(8):
        workspace.turn.buffer ^= call % 3 == 0
        options = {"backend": "portable", "block_m": 64, "block_n": 128} if call % 4 == 1 else LARGE
        (assert_gathers if call % 2 else assert_scatters)(workspace, 560, 264, options)


def test_a_graph_of_one_call_replays_on_new_rows():
    workspace, weight = make_workspace(8, 40, 520), integers(264, 520)
    shard, out = integers(40, 520), integers(320, 264)
    launch = all_gather_gemm_call(
        shard, weight, out, workspace, chosen(workspace, AG_GEMM, (320, 264, 520), LARGE)
    ).bind()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch()
    for _ in range(3):
        shard.copy_(offer(workspace, a := integers(320, 520)))
        graph.replay()
        assert torch.equal(out.double(), a.double() @ weight.double().T)


@pytest.mark.parametrize("options", [LARGE, LARGE | {"num_comm_sms": 9}])
@pytest.mark.parametrize("product", [gathered_product, scattered_product])
@pytest.mark.parametrize("calls_before", [0, 2])
def test_a_silent_peer_is_named_and_its_part_is_poisoned(product, options, calls_before):
    """After some calls it is the wait for its buffer that expires, and before any the wait for its pushes."""
    workspace = scatter_workspace(8, 128, 520, timeout_s=0.1)
    set_epoch(workspace, calls_before)
    workspace.started[5] = 0
    out = product(silence(workspace, 5), integers(1024, 520), integers(520, 520), options)
    with pytest.raises(KernelTimeout, match="rank 5"):
        workspace.fabric.synchronize()
    assert (out[640:768] if product is gathered_product else out).isnan().all()
