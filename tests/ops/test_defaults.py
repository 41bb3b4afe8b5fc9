"""The options that agg chooses for the portable back end."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agg.config.chunks import MAX_SEGMENTS, cut_chunks
from agg.config.device import NOMINAL_H100
from agg.config.shape import Shape
from agg.ops.estimate import Estimate
from tests.benchmark.plan.planning import plan


def chosen(shape, link="nvlink4", options=None, **request):
    options = {"backend": "portable", **(options or {})}
    [row] = plan(shapes=[shape], link=link, host_bytes=None, timeout=80_000, options=options, **request)
    return row.options


@given(
    rows=st.integers(1, 20_000),
    n=st.integers(1, 4000),
    k=st.integers(1, 8000),
    world=st.integers(1, 64),
    link=st.sampled_from(["hbm", "host", "nvlink4", "1GB/s", "9TB/s"]),
    device=st.sampled_from(
        [(80, 108, 166_912), (86, 84, 101_376), (90, 2, 232_448), (90, 16, 232_448), (100, 148, 232_448)]
    ),
    options=st.sampled_from(
        [{}, {"block_m": 256}, {"num_warps": 4}, {"split_parts": 16}, {"split_tiles": 120}, {"rejoin": False}]
    ),
)
def test_whatever_is_left_open_gets_a_value_that_the_device_accepts(rows, n, k, world, link, device, options):
    arch, sm_count, shared_bytes = device
    spec = replace(NOMINAL_H100, arch=arch, sm_count=sm_count, shared_bytes=shared_bytes)
    result = chosen(f"{rows * world}x{8 * n}x{8 * k}", link, world=world, device=spec, options=options)
    assert 1 <= result.roles().comm_ctas < sm_count
    assert result.split_tiles * result.split_parts <= 240
    assert all(getattr(result, name) == value for name, value in options.items())


def copying_sms(gb_per_s):
    """For a shape whose GEMM is far shorter than its gather."""
    return chosen("32768x512x16384", f"{gb_per_s}GB/s").roles().comm_ctas


@given(slow=st.integers(1, 700), more=st.integers(1, 300))
def test_where_the_link_is_the_limit_a_faster_one_never_gets_fewer_sms(slow, more):
    assert copying_sms(slow) <= copying_sms(slow + more)


@pytest.mark.parametrize(("gb_per_s", "filling"), [(25, 1), (100, 4), (370, 12), (700, 23)])
def test_enough_sms_copy_to_fill_the_link_and_at_most_four_more(gb_per_s, filling):
    """An SM copies a chunk of 1 MiB in 34 µs, which is 31 GB/s."""
    assert filling <= copying_sms(gb_per_s) <= filling + 4


def test_tiles_are_smaller_where_the_link_is_the_limit():
    sizes = [options.block_m * options.block_n for options in map(chosen, ("4096", "8192", "32768"))]
    assert sizes == sorted(set(sizes))


def test_a_few_tiles_over_a_whole_number_of_waves_are_split_and_full_waves_are_not():
    """120 SMs compute. 121 and 120 row blocks make 1210 and 1200 tiles."""
    options = {"num_comm_sms": 12, "rejoin": False, "stage_helpers": 0}
    assert chosen("15488x2560x16384", world=1, options=options).split_parts > 1
    assert chosen("15360x2560x16384", world=1, options=options).split_tiles == 0


def test_where_whole_waves_trail_a_slow_link_two_waves_of_tapered_parts_end_the_call():
    options = chosen("8192x13312x16384", "host")
    waves = options.split_tiles * options.split_parts / 132
    assert 1.75 < waves <= 2 and options.taper_parts


@pytest.mark.parametrize(("arch", "block_n"), [(90, 256), (100, 128)])
def test_only_on_hopper_does_promoted_fp8_get_the_largest_tile(arch, block_n):
    options = chosen("32768", dtype="fp8", device=replace(NOMINAL_H100, arch=arch))
    assert (options.tile, options.num_warps) == ((128, block_n, 128), 8)


def test_the_last_wave_worked_by_hand():
    """5 tiles on 2 SMs take 3 tiles' time. With the fifth split 2 : 1, 2⅔, and the cost of splitting."""
    estimate = Estimate(Shape(640, 256, 65536), 1, 2, math.inf, 128, 256)
    assert estimate.end_us([0, 0], 0, 1) == pytest.approx(3 * estimate.tile_us)
    assert estimate.end_us([0, 0], 1, 2) == pytest.approx(8 / 3 * estimate.tile_us, rel=0.01)


@given(tiles=st.integers(20, 200), starts_us=st.lists(st.integers(0, 100), min_size=1, max_size=8))
def test_the_estimate_ends_when_sms_that_take_one_tile_after_another_do(tiles, starts_us):
    estimate = Estimate(Shape(128 * tiles, 256, 4096), 1, len(starts_us), math.inf, 128, 256)
    free_us = list(starts_us)
    for _ in range(tiles):
        free_us[free_us.index(min(free_us))] += estimate.tile_us
    assert estimate.end_us(starts_us, 0, 1) == pytest.approx(max(free_us))


@given(rows=st.integers(1, 256), vectors=st.integers(1, 100_000), chunk_kib=st.integers(1, 65536))
def test_chunks_cover_a_row_in_few_segments_none_of_them_empty(rows, vectors, chunk_kib):
    chunks = cut_chunks(rows, 16 * vectors, 1024 * chunk_kib)
    assert 1 <= chunks.rows <= rows
    assert chunks.segments <= MAX_SEGMENTS
    assert (chunks.segments - 1) * chunks.segment_bytes < 16 * vectors <= chunks.segments * chunks.segment_bytes
