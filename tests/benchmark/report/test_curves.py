"""Plots against the SM count."""

import pytest

from agg.benchmark.report.labels import setup_of
from agg.benchmark.report.plots.curves import draw_bandwidth, draw_split, split_sweeps
from agg.benchmark.report.plots.render import render
from tests.benchmark.records.samples import make_row


def split_row(sms, fused_ms, rejoin=True, source="command-line"):
    return make_row(
        {"fused": fused_ms, "gemm": 1.0},
        options={"num_comm_sms": sms, "rejoin": rejoin},
        option_sources={"num_comm_sms": source},
        launched={"comm_ctas": sms},
    )


def curves(axes):
    return {bars.get_label(): bars.lines[0].get_xydata().tolist() for bars in axes.containers}


SPLITS = [
    split_row(8, 2.5),
    split_row(2, 5),
    split_row(2, 6, False),
    split_row(8, 3, False),
    split_row(5, 2.4, source="auto"),
]


def test_the_split_plot_has_a_curve_with_and_without_rejoining_and_marks_auto_and_the_limit():
    [axes] = draw_split(setup_of(SPLITS[0], "GPU"), split_sweeps(SPLITS)).axes
    assert curves(axes) == {"rejoining": [[2, 5], [8, 2.5]], "not rejoining": [[2, 6], [8, 3]]}
    marks = {line.get_label(): line.get_ydata()[0] for line in axes.lines}
    assert (marks["auto, rejoining"], marks["rejoining, limit: max(gemm, link)"]) == (2.4, 2.0)


def test_each_row_of_the_split_plot_has_the_limit_of_its_own_clock():
    rows = [make_row({"fused": ms + 1, "gemm": ms}, launched={"comm_ctas": sms}) for sms, ms in ((2, 3), (8, 4))]
    [axes] = draw_split(setup_of(rows[0], "GPU"), split_sweeps(rows)).axes
    assert axes.lines[-1].get_xydata().tolist() == [[2, 3], [8, 4]]


def test_rows_that_differ_in_another_option_make_no_curve_together():
    def row(sms, fast_accum):
        options, sources = {"fast_accum": fast_accum}, {"fast_accum": "sweep-file"}
        return make_row(options=options, option_sources=sources, launched={"comm_ctas": sms})

    assert split_sweeps([row(2, False), row(8, True)]) == []
    sweeps = split_sweeps([row(sms, fast_accum) for sms in (2, 8) for fast_accum in (False, True)])
    titles = [axes.get_title() for axes in draw_split(setup_of(sweeps[0][0], "GPU"), sweeps).axes]
    assert titles == [f"8000x1000x1000\nfast_accum = {value}" for value in ("false", "true")]


@pytest.mark.slow
def test_only_a_sweep_over_splits_gets_that_plot():
    def names(rows):
        return {name.partition(".")[0] for name, _ in render(setup_of(rows[0], "GPU"), rows)}

    assert names(SPLITS) == {"split", "time", "tflops"}
    assert names(SPLITS[:1]) == {"time", "tflops"}


def test_bandwidth_is_the_bytes_of_the_chosen_columns_over_the_time():
    """8000 rows of 500 two-byte columns are 8 MB."""
    rows = [
        make_row({"copy": ms}, op="gather", variant="first_columns", n=500, launched={"comm_ctas": sms})
        for sms, ms in ((1, 0.2), (4, 0.05))
    ]
    [axes] = draw_bandwidth(setup_of(rows[0], "GPU"), rows).axes
    assert curves(axes) == {"first_columns, 7.629 MiB": [[1, 40], [4, 160]]}


def test_each_bandwidth_curve_has_its_own_baseline():
    rows = [
        make_row({"copy": 0.1, "gather": ms}, op="gather", variant=variant, n=500)
        for variant, ms in (("default", 0.05), ("repeated_rows", 0.2))
    ]
    [axes] = draw_bandwidth(setup_of(rows[0], "GPU"), rows).axes
    dashed = [line for line in axes.lines if line.get_linestyle() == "--" and len(line.get_ydata())]
    assert [(line.get_color(), line.get_ydata()[0]) for line in dashed] == [("C0", 160), ("C1", 40)]
