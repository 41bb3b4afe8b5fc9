import pytest

from agg.report.labels import format_ms
from agg.report.table import print_results
from tests.records.samples import make_results, make_row


def printed(capsys, *rows, **environment):
    print_results(make_results(*rows, **environment))
    return capsys.readouterr().out


def cells(text):
    return [line.split() for line in text.splitlines() if line.startswith("8000x")]


@pytest.mark.parametrize("columns", ["30", "200"])
def test_a_row_shows_every_digit_on_any_terminal(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    assert cells(printed(capsys)) == [
        ["8000x1000x1000", "8", "2.500", "1.000", "2.200", "3.250", "1.25", "1.30", "1.7e-03", "ok"]
    ]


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
