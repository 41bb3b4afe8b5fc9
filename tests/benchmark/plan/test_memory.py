from dataclasses import replace

import pytest

from agg.config.device import NOMINAL_H100
from agg.errors import BadInput
from tests.benchmark.plan.planning import plan

GIB = 2**30


def test_large_shapes_fit_an_h100():
    shapes = ["32768", "8192x13312x16384", "132096x1024x16384"]
    assert len(plan(shapes=shapes, check_calls=200)) == 3


def test_a_shape_that_cannot_fit_is_refused_even_when_it_comes_last():
    # A is 32 GiB, and solo holds it three times.
    with pytest.raises(BadInput, match=r"131072x16384x131072 needs .* 79\.0 GiB is free\. Use a smaller shape"):
        plan(shapes=["4096", "128k"])


def test_ranks_that_share_a_gpu_share_its_memory():
    # A is 8 GiB, and each rank holds it twice.
    assert plan(shapes=["64k"])
    with pytest.raises(BadInput, match=r"9\.9 GiB is free\. Use a smaller shape or fewer ranks"):
        plan(NOMINAL_H100.share(8), shapes=["64k"], placement="shared", world=8)


def test_only_the_host_link_needs_host_memory():
    assert plan(shapes=["32768"], link="hbm", host_bytes=GIB)
    with pytest.raises(BadInput, match=r"needs 2\.0 GiB of host memory"):
        plan(shapes=["32768"], link="host", host_bytes=GIB)


def test_the_outputs_of_the_back_to_back_check_count():
    # The output is 2 GiB: three times that without the check, and eight more with it.
    small = replace(NOMINAL_H100, memory_bytes=12 * GIB)
    assert plan(small, shapes=["32768x32768x64"])
    with pytest.raises(BadInput, match="Use a smaller shape"):
        plan(small, shapes=["32768x32768x64"], check_calls=200)
