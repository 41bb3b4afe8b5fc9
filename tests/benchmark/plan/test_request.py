import pytest

from agg.benchmark.plan.job import Method
from agg.errors import BadInput
from tests.benchmark.plan.planning import job_for


@pytest.mark.parametrize("placement", ["cpu", "solo", "gpus"])
def test_the_default_shapes_suit_every_world_size(placement):
    for world in range(1, 65):
        shapes = [row.shape for row in job_for(placement=placement, world=world).rows]
        assert shapes
        assert all(m % world == 0 and n % 8 == 0 and k % 8 == 0 for m, n, k in shapes)


def test_a_repeated_shape_gets_an_id_of_its_own():
    assert [row.id for row in job_for(shapes=["4096", "8k", "4k"], dtype="FP16").rows] == [
        "ag-gemm-4096x512x4096-fp16",
        "ag-gemm-8192x1024x8192-fp16",
        "ag-gemm-4096x512x4096-fp16-2",
    ]


def test_implementations_are_named_once_and_in_their_usual_order():
    assert job_for(impls=["Serial", "fused", "serial"]).impls == ("fused", "serial")


def test_the_copy_is_timed_beside_nccl_only_on_gpus():
    assert job_for(placement="solo").impls == ("fused", "gemm", "gather", "serial", "pipelined", "async-tp")
    assert job_for(placement="gpus").impls == (*job_for(placement="solo").impls, "copy", "copy-engine")


def test_counts_are_kept_exactly():
    assert job_for(warmup=0, iters=7, check_calls=200, timeout=5).method == Method(0, 7, 200, 5.0)


def test_an_unknown_name_is_refused_with_the_nearest():
    with pytest.raises(BadInput, match=r"'fuesd'\. Did you mean fused\? Use one of: fused, gemm"):
        job_for(impls=["fuesd"])
