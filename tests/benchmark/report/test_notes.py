import pytest

from agg.benchmark.report.table import where_fusing_pays
from tests.benchmark.records.samples import sampled_row


def row(m, fused_ms, spread=0.001, **changes):
    return sampled_row(fused_ms, spread, m=m, timings=sampled_row(1.0, impl="serial").timings, **changes)


@pytest.mark.parametrize(
    ("rows", "sentence"),
    [
        ([row(32, 0.8), row(8, 1.2), row(16, 0.9)], "Fusing starts to pay at 16x1000x1000."),
        ([row(8, 0.9), row(16, 0.9)], "Fusing pays at every shape, from 8x1000x1000 up."),
        ([row(8, 1.2), row(16, 0.99, spread=0.2)], "Fusing does not pay at any of these shapes."),
        ([row(8, 0.9), row(16, 1.2)], "Fusing pays at 8x1000x1000, and not at 16x1000x1000."),
        ([row(8, 0.9, label="a qkv"), row(8, 1.2, label="a qkv")], "Fusing pays at 8x1000x1000 for a qkv."),
    ],
)
def test_where_fusing_pays(rows, sentence):
    assert where_fusing_pays(rows) == [sentence]


def test_nothing_is_said_without_serial():
    assert where_fusing_pays([sampled_row(1.0)]) == []
