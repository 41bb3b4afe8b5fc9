import pytest

from agg.benchmark.records.results import GpuState, Timing
from agg.benchmark.report.labels import format_ms
from agg.benchmark.report.table import print_results
from tests.benchmark.records.samples import make_results, make_row


def printed(capsys, *rows, **environment):
    print_results(make_results(*rows, **environment))
    return capsys.readouterr().out


def cells(text):
    return [line.split() for line in text.splitlines() if line.startswith("8000x")]


@pytest.mark.parametrize("columns", ["30", "200"])
def test_a_row_shows_every_digit_on_any_terminal(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    times, _ = cells(printed(capsys))
    assert times == ["8000x1000x1000", "8", "2.500", "1.000", "2.200", "3.250", "1.25", "1.30", "1.7e-03", "ok"]


def test_the_second_table_has_what_follows_from_the_times(capsys):
    """16 GFLOP in 2.5 ms against a peak of 64 TFLOP/s; 1.5 of 2.25 ms exposed; 14 MB received in 2.2 ms."""
    fused = Timing(
        median_ms=2.5, samples_ms=[2.475, 2.525] * 3, rank_medians_ms=[2.0, 2.5], slowest_rank=1,
        sm_clock_mhz=1410, energy_mj=1500,
    )  # fmt: skip
    row = make_row(peak_tflops=64, timings=make_row().timings | {"fused": fused})
    _, derived = cells(printed(capsys, row))
    assert derived[2:] == ["1.0%", "6", "10%", "1.500", "33%", "6.364", "1,500.0", "1410", "1"]


def test_without_a_maximum_clock_there_is_no_share_of_peak(capsys):
    assert "of peak" not in printed(capsys)


def test_throttling_is_shown_with_its_reasons_beside_the_times(capsys):
    states = [GpuState(rank=0), GpuState(rank=1, throttle_reasons=["hardware thermal"])]
    text = printed(capsys, make_row(flags=["throttled"], gpu_states=states))
    times, derived = cells(text)
    assert (times[2], derived[-1]) == ("2.500", "throttled")
    assert "lowered its clock for hardware thermal" in text


def test_rows_at_a_logs_rates_share_a_table_that_shows_each_rate(capsys):
    rows = [make_row(link="nccl-tests", link_bytes_per_s=rate) for rate in (7e9, 14e9)]
    text = printed(capsys, *rows)
    assert text.count("link nccl-tests (modelled") == 1
    assert [line[2] for line in cells(text)[:2]] == ["7.000", "14.00"]


def test_a_failed_row_shows_its_reason_and_no_times(capsys):
    text = printed(capsys, make_row(status="failed", error="fused was wrong.", rel_error=0.5))
    assert cells(text)[0][2:] == [*"------", "5.0e-01", "failed"]
    assert "8000x1000x1000 failed: fused was wrong." in text


def test_each_placement_and_link_gets_its_own_titled_table(capsys):
    text = printed(capsys, make_row(), make_row(placement="cpu", link="none", link_bytes_per_s=None))
    assert "placement solo, link 7GB/s (modelled, 7 GB/s)" in text
    assert "placement cpu, no link\nSome GPU; these times say nothing about a GPU" in text


def test_text_from_a_file_is_neither_markup_nor_control_codes(capsys):
    text = printed(capsys, make_row({"[/bold]:smile:": 1.0}), device="\x1b[2J[red]GPU")
    assert "[/bold]:smile:" in text
    assert r"\x1b[2J[red]GPU" in text


@pytest.mark.parametrize(
    ("ms", "text"),
    [(0.0312345, "0.03123"), (0.5, "0.5000"), (9.99996, "10.00"), (13.0, "13.00"), (123456.7, "123457")],
)
def test_a_time_has_four_significant_digits(ms, text):
    assert format_ms(ms) == text
