import pytest
from matplotlib.figure import Figure

from agg.benchmark.report.plots.figures import write_title

TITLE = "ag-gemm, bf16, world 8, placement solo, link nvlink4 (modelled, 370 GB/s), latency 2.5 µs"


@pytest.mark.parametrize("inches", [6.2, 7.5, 8.0])
def test_a_title_does_not_break_within_a_figure(inches):
    figure = Figure(figsize=(inches, 3))
    write_title(figure, [TITLE])
    title = figure.get_suptitle()
    assert title.split("\n") != [TITLE] == [title.replace("\n", " ")]
    assert "370 GB/s" in title and "latency 2.5 µs" in title
