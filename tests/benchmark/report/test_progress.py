import pytest

from agg.benchmark.report.progress import SweepProgress
from tests.benchmark.records.samples import make_row


@pytest.mark.parametrize(("shown", "expected"), [(True, "[1/2] 8000x1000x1000 ok\n"), (False, "")])
def test_a_log_gets_one_line_per_row_from_the_leading_rank(capsys, monkeypatch, shown, expected):
    monkeypatch.setattr("rich.console.Console.is_terminal", False)
    with SweepProgress(2, shown) as progress:
        progress.announcer(make_row().shape)("timing")
        progress.finish(make_row())
    assert capsys.readouterr() == ("", expected)


def test_a_terminal_gets_a_bar_with_the_shape_and_its_phase(capsys, monkeypatch):
    monkeypatch.setattr("rich.console.Console.is_terminal", True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with SweepProgress(2, shown=True) as progress:
        progress.announcer(make_row().shape)("timing")
    assert "8000x1000x1000: timing" in capsys.readouterr().err
