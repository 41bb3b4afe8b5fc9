import pytest

from agg.benchmark.records.results import GpuState, Timing
from agg.benchmark.report.labels import format_ms
from agg.benchmark.report.table import print_results
from tests.benchmark.records.samples import make_results, make_row
from tests.benchmark.report.model_runs import block_rows, layer_row


def printed(capsys, *rows, **environment):
    print_results(make_results(*rows, **environment))
    return capsys.readouterr().out


def cells(text):
    return [line.split() for line in text.splitlines() if line.startswith("8000x")]


@pytest.mark.parametrize("columns", ["30", "200"])
def test_a_row_shows_every_digit_on_any_terminal(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    times, _ = cells(printed(capsys))
    assert " ".join(times) == "8000x1000x1000 8 2.500 1.000 2.200 3.250 1.25 1.30 no difference 1.00 1.7e-03 ok"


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


def test_each_row_names_its_best_and_fused_is_judged_against_it(capsys):
    text = printed(capsys, *block_rows())
    lines = [line.split() for line in text.splitlines() if line.endswith("ok")]
    assert [line[-4:-2] for line in lines[3:]] == [["serial", "2.00"], ["difference", "1.00"], ["mine", "1.11"]]
    assert "mine beats fused at 4096x1000x1000." in text


def test_operators_worlds_and_dtypes_each_get_a_table_and_share_their_notes(capsys):
    noisy = {"flags": ["noisy"], "link": "nvlink4"}
    rows = [*block_rows(**noisy), *block_rows(world=2, dtype="fp16", **noisy)]
    text = printed(capsys, *rows)
    assert [line.partition(", placement")[0] for line in text.splitlines() if ", placement" in line] == [
        "ag-gemm, bf16, world 8", "gemm-rs, bf16, world 8", "ag-gemm, fp16, world 2", "gemm-rs, fp16, world 2",
    ]  # fmt: skip
    assert "Fusing starts to pay at 256x1000x1000 for tiny qkv." in text
    assert (text.count("noisy: "), text.count("is an estimate"), text.count("estimate ms")) == (1, 1, 4)


@pytest.mark.parametrize(
    "changes", [{"placement": "shared", "link": "none", "link_bytes_per_s": None}, {"world": 1}]
)
def test_without_a_link_there_is_no_overlap_figure_and_no_advice(capsys, changes):
    row = layer_row("qkv", 8, {"fused": 0.9, "gemm": 1.0, "serial": 1.1, "pipelined": 0.8}, **changes)
    text = printed(capsys, row)
    assert [word for word in ("overlap", "exposed", "Fusing", "beats") if word in text] == []
    assert "overlap_efficiency" not in row.model_dump(exclude_none=True)


def test_a_long_label_is_shortened_and_keeps_its_layer(capsys):
    text = printed(capsys, make_row(label="x" * 356 + " qkv"))
    assert "xx...xx" in text and "x qkv" in text and max(map(len, text.splitlines())) < 200
