"""Plots against the SM count."""

from agg.report.curves import draw_bandwidth, draw_split, split_sweeps
from agg.report.labels import setup_of
from agg.report.render import render
from tests.records.samples import make_row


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
    assert (marks["auto, rejoining"], marks["limit: max(gemm, link)"]) == (2.4, 2.0)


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
