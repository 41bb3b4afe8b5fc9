"""Which layers a report sums, and which sums it sets side by side."""

from agg.benchmark.report.answer.studies import find_studies
from agg.benchmark.report.answer.tables import side_by_side
from tests.benchmark.records.samples import make_results
from tests.benchmark.report.model_runs import block_rows, layer_row


def test_the_layers_with_an_all_reduce_do_not_stand_beside_a_whole_block():
    run = make_results(*block_rows(), layer_row("mlp-down", 256, {"fused": 1.0, "serial": 2.0}, op="gemm-ar"))
    assert side_by_side(find_studies({"a": run})) == []
    assert [(found.title, len(found.keys)) for found in side_by_side(find_studies({"a": run, "b": run}))] == [
        ("one block, forward", 2),
        ("one block's layers with gemm-ar, forward", 2),
    ]
