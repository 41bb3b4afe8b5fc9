import pytest
from matplotlib.collections import LineCollection

from agg.benchmark.report.labels import by_setup
from agg.benchmark.report.plots.by_shape import QUANTITIES, draw
from tests.benchmark.records.samples import make_results, make_row

TIME, TFLOPS = QUANTITIES


def drawn(quantity, *rows):
    [(setup, rows)] = by_setup(make_results(*rows)).items()
    return draw(setup, rows, quantity)


def heights(axes):
    return [bar.get_height() for bar in axes.patches]


def line_ends(axes):
    """The low and high end of each whisker, then of the limit."""
    lines = [found for found in axes.collections if isinstance(found, LineCollection)]
    return [y for found in lines for segment in found.get_segments() for y in segment[:, 1]]


def test_times_are_bars_from_zero_with_a_scale_for_each_shape():
    small, large = drawn(
        TIME, make_row({"fused": 0.03, "gemm": 0.02}), make_row({"fused": 13.0, "gemm": 12.0})
    ).axes
    assert (heights(small), heights(large)) == ([0.03, 0.02], [13.0, 12.0])
    assert small.get_ylim()[0] == large.get_ylim()[0] == 0


def test_the_spread_and_the_limit_are_drawn_in():
    # Of samples at a half, once and twice the median, the percentiles are 0.6 and 1.8 times it.
    [axes] = drawn(TIME, make_row({"fused": 2.5, "gemm": 1.0})).axes
    assert line_ends(axes) == pytest.approx([1.5, 4.5, 0.6, 1.8, 2.0, 2.0])


def test_tflops_match_figures_worked_by_hand_and_leave_the_gather_out():
    # 16 GFLOP in 2.5, 1 and 3.25 ms, and in the link's 2 ms.
    figure = drawn(TFLOPS, make_row())
    assert heights(figure.axes[0]) == pytest.approx([6.4, 16.0, 4.923], rel=1e-4)
    assert line_ends(figure.axes[0])[-1] == pytest.approx(8.0)
    legend = [text.get_text() for text in figure.legends[0].texts]
    assert legend == ["fused", "gemm", "serial", "limit: max(gemm, link)"]


def test_a_failed_row_keeps_its_place_and_has_no_bars():
    _, failed = drawn(TIME, make_row(), make_row(status="failed")).axes
    assert (heights(failed), failed.get_xticklabels()[0].get_text()) == ([], "8000x1000x1000\nfailed")


@pytest.mark.parametrize("quantity", QUANTITIES, ids=lambda quantity: quantity.name)
def test_times_too_far_apart_for_bars_get_a_log_scale(quantity):
    [axes] = drawn(quantity, make_row({"fused": 1000.0, "gemm": 0.2})).axes
    assert axes.get_yscale() == "log"


def test_many_shapes_share_one_panel_of_bounded_size():
    figure = drawn(TIME, *[make_row()] * 500)
    [axes] = figure.axes
    assert len(axes.lines[0].get_xdata()) == 500
    assert figure.get_figwidth() <= 24


def test_rows_of_one_shape_are_told_apart_by_the_option_that_was_swept():
    rows = [
        make_row(options={"fast_accum": on}, option_sources={"fast_accum": "sweep-file"}) for on in (False, True)
    ]
    ticks = [axes.get_xticklabels()[0].get_text().splitlines()[1] for axes in drawn(TIME, *rows).axes]
    assert ticks == ["fast_accum = false", "fast_accum = true"]


def test_many_numbers_of_tokens_make_a_panel_per_layer():
    tokens = range(7, 0, -1)
    rows = [make_row({"fused": m * n}, m=8 * m, n=n, label=f"layer {n}") for n in (8, 16) for m in tokens]
    first, second = drawn(TIME, *rows).axes
    assert second.get_title() == "layer 16: N = 16, K = 1000"
    assert first.lines[0].get_xydata().tolist() == [[8 * m, 8 * m] for m in sorted(tokens)]
