import pytest

from tests.benchmark.records.samples import make_row


def test_a_paced_link_takes_bytes_over_its_rate_whatever_the_gather_took():
    row = make_row()
    assert (row.link_ms, row.limit_ratio, row.speedup) == pytest.approx((2.0, 1.25, 1.3))


def test_shape_8192_takes_317_microseconds_on_nvlink4():
    row = make_row(m=8192, n=1024, k=8192, link="nvlink4", link_bytes_per_s=370e9)
    assert row.link_ms == pytest.approx(0.317407, rel=1e-5)


def test_a_gemm_slower_than_the_link_is_the_limit():
    assert make_row({"fused": 4.4, "gemm": 4.0}).limit_ratio == pytest.approx(1.1)


def test_a_real_link_takes_the_time_of_the_fastest_gather():
    row = make_row({"fused": 3.0, "gemm": 1.0, "gather": 2.5, "copy": 2.0}, link="p2p", link_bytes_per_s=None)
    assert (row.link_ms, row.limit_ratio) == (2.0, 1.5)


def test_one_rank_receives_nothing():
    row = make_row(world=1)
    assert (row.link_ms, row.limit_ratio) == (0, 2.5)


def test_ranks_without_a_link_have_a_speedup_and_no_limit():
    row = make_row(placement="shared", link="none", link_bytes_per_s=None)
    assert (row.link_ms, row.limit_ratio, row.speedup) == (None, None, 1.3)


def test_nothing_is_derived_from_what_was_not_timed():
    row = make_row({"fused": 3.0, "gemm": 1.0}, link="host", link_bytes_per_s=None)
    assert (row.link_ms, row.limit_ratio, row.speedup) == (None, None, None)


def test_a_failed_row_reports_no_speed():
    row = make_row(status="failed")
    assert (row.median_ms("fused"), row.limit_ratio, row.speedup) == (None, None, None)


def test_64_mib_gathered_by_4_ranks_in_a_millisecond():
    row = make_row({"gather": 1.0}, m=8192, k=4096, world=4)
    assert (round(row.algbw_gb_per_s["gather"], 1), round(row.busbw_gb_per_s["gather"], 1)) == (67.1, 50.3)


def test_rates_and_overlap_match_figures_worked_by_hand():
    """16 GFLOP. Of the 2.25 ms that serial adds to the GEMM, fused leaves 1.5."""
    row = make_row(peak_tflops=64)
    assert row.tflops == pytest.approx({"fused": 6.4, "gemm": 16, "serial": 4.923}, rel=1e-4)
    assert (row.exposed_comm_ms, row.overlap_efficiency, row.share_of_peak) == pytest.approx((1.5, 1 / 3, 0.1))


@pytest.mark.parametrize("serial_ms", [0.9, 1.0])
def test_there_is_no_overlap_efficiency_without_anything_to_hide(serial_ms):
    assert make_row({"fused": 1.1, "gemm": 1.0, "serial": serial_ms}).overlap_efficiency is None
