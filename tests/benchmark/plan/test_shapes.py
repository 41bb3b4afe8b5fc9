import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agg.benchmark.plan.shapes import check_shape, parse_shape
from agg.config.shape import Shape
from agg.errors import BadInput


def read(text, world):
    return check_shape(parse_shape(text, world), world, text)


@pytest.mark.parametrize(
    ("text", "world", "expected"),
    [
        ("4096", 8, (4096, 512, 4096)),
        ("8k", 2, (8192, 4096, 8192)),
        (" 8K ", 1, (8192, 8192, 8192)),
        ("8192x7168x8192", 8, (8192, 7168, 8192)),
        ("4k X 512 × 12k", 8, (4096, 512, 12288)),
        ("381x3696x320", 3, (381, 3696, 320)),
        ("64x8x8", 64, (64, 8, 8)),
    ],
)
def test_a_shape_reads_as_m_n_k(text, world, expected):
    assert read(text, world) == expected


@pytest.mark.parametrize("text", ["", "big", "64x64", "8x8x8x8", "-64", "1.5k", "1e4", "64x", "64 128", "9" * 5000])
def test_a_malformed_shape_is_refused_with_the_syntax(text):
    with pytest.raises(BadInput, match=r"is not a shape\. Write S or MxNxK"):
        read(text, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4100x512x4096", "M = 4100 does not divide among 8 ranks. Use a multiple of 8, such as 4096 or 4104."),
        ("4096x513x4096", "N = 513 does not make 16-byte rows. Use a multiple of 8, such as 512 or 520."),
        ("4096x512x4", "K = 4 does not make 16-byte rows. Use a multiple of 8, such as 8."),
        ("4104", "N = 513 does not make 16-byte rows. Use a multiple of 64, such as 4096 or 4160."),
        ("0", "M = 0 is out of range. Use 64 to"),
        ("8x8x2147483648", "K = 2147483648 is out of range"),
    ],
)
def test_a_shape_that_cannot_run_is_refused_with_the_nearest_that_can(text, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read(text, 8)


@given(st.integers(1, 100_000), st.integers(1, 64))
def test_a_size_that_a_refusal_suggests_is_accepted(size, world):
    try:
        read(str(size), world)
        sizes = [size]
    except BadInput as refusal:
        sizes = [int(number) for number in re.findall("[0-9]+", str(refusal).rpartition("Use ")[2])]
    assert sizes
    assert [read(str(size), world).m for size in sizes] == sizes


def test_flops_and_received_bytes_match_figures_worked_by_hand():
    shape = Shape(8192, 1024, 8192)
    assert shape.flops == 137_438_953_472
    assert shape.received_bytes(8) == 112 * 2**20
    assert shape.received_bytes(1) == 0
