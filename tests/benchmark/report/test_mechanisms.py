"""Rows of several mechanisms in the table and the plots. Their limit is the link's 2 ms."""

import pytest

from agg.benchmark.report.grid import as_text
from agg.benchmark.report.labels import setup_of
from agg.benchmark.report.plots.curves import draw_split, split_sweeps
from agg.benchmark.report.plots.mechanisms import draw_mechanisms, mechanism_contests
from agg.benchmark.report.table import summarise
from tests.benchmark.records.samples import make_results, make_row


def row_with(count, fused_ms, **changes):
    options = {"mechanism": "sms" if count else "warps", "num_comm_sms": count, "backend": "sm90"}
    sources = {"mechanism": "command-line", "num_comm_sms": "command-line" if count else "auto"}
    stored = {"options": options, "option_sources": sources, "launched": {"comm_ctas": count}}
    return make_row({"fused": fused_ms, "gemm": 1.0}, **stored | changes)


ROWS = [row_with(4, 5.0), row_with(8, 3.0), row_with(16, 4.0), row_with(0, 2.5)]
SETUP = setup_of(ROWS[0], "Some GPU")


def test_the_table_names_each_rows_mechanism_once():
    text = as_text(summarise(make_results(*ROWS)))
    times = text[: text.index("TFLOP/s")]
    assert "sms 8" in times and times.count("warps") == 1 and "auto" not in times


def test_the_plot_has_the_limit_ratio_of_each_mechanisms_fastest_row():
    [axes] = draw_mechanisms(SETUP, mechanism_contests([*ROWS, row_with(8, 9.0, n=8)])).axes
    assert [bar.get_height() for bar in axes.patches] == pytest.approx([1.5, 1.25])
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["8000x1000x1000\nsplit: 8 SMs"]


def test_the_copy_engine_is_set_against_warps_alone_and_the_table_says_where_it_did_not_overlap():
    copied = row_with(0, 3.5, options=ROWS[-1].options | {"mechanism": "copy-engine"})
    [axes] = draw_mechanisms(SETUP, mechanism_contests([ROWS[-1], copied])).axes
    assert [bar.get_height() for bar in axes.patches] == pytest.approx([1.25, 1.75])
    for placement, noted in (("solo", True), ("gpus", False)):
        text = as_text(summarise(make_results(copied.model_copy(update={"placement": placement}))))
        assert ("the driver copies with SMs" in text) == noted


def test_against_the_sm_count_warps_are_a_line_and_no_count():
    assert split_sweeps(ROWS[2:]) == []
    [axes] = draw_split(SETUP, split_sweeps(ROWS)).axes
    assert list(axes.get_xticks()) == [4, 8, 16]
    assert [line.get_ydata()[0] for line in axes.lines if line.get_label().startswith("warps")] == [2.5]
