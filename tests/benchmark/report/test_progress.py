import pytest

from agg.benchmark.plan.settings import Settings
from agg.benchmark.plan.sweep import make_sweep
from agg.benchmark.report.progress import SweepProgress
from tests.benchmark.records.samples import make_row

LINES = """\
[1/4] ag-gemm-8x8x8-bf16-w2 ok
[2/4] gemm-rs-8x8x8-bf16-w2 ok
[3/4] ag-gemm-8x8x8-bf16-w4 ok
[4/4] gemm-rs-8x8x8-bf16-w4 ok
"""


@pytest.mark.parametrize(("shown", "expected"), [(True, LINES), (False, "")])
def test_a_log_gets_a_line_per_row_with_its_operator_and_world(capsys, monkeypatch, shown, expected):
    monkeypatch.setattr("rich.console.Console.is_terminal", False)
    settings = Settings(placement="cpu", shapes=["8x8x8"], lists={"op": ["ag-gemm", "gemm-rs"], "world": [2, 4]})
    jobs, _ = make_sweep(settings, {}, lambda: 0)
    with SweepProgress(4, shown) as progress:
        for [row] in (job.rows for job in jobs):
            progress.announcer(row.id)("timing")
            progress.finish(make_row(id=row.id))
    assert capsys.readouterr() == ("", expected)


def test_a_narrow_terminal_gets_a_bar_with_the_row_and_its_phase(capsys, monkeypatch):
    monkeypatch.setattr("rich.console.Console.is_terminal", True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    with SweepProgress(180, shown=True) as progress:
        progress.announcer("gemm-rs-8192x8192x7168-bf16-input-gradient-w8")("timing")
    assert "gemm-rs-8192x8192x7168-bf16-input-gradient-w8: timing" in capsys.readouterr().err
