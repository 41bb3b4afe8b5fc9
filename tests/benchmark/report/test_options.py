"""The report of a sweep that ran each product with several options."""

import pytest

from agg.benchmark.report.answer.studies import find_studies
from agg.benchmark.report.answer.tables import shape_table
from agg.benchmark.report.answer.verdicts import layer_sentences
from agg.benchmark.report.html.page import render_page
from tests.benchmark.records.samples import make_results
from tests.benchmark.report.model_runs import layer_row


def row_with(fused_ms, tokens=256, chosen=None, **given):
    """agg has `chosen` the options that were not `given`."""
    options = {"mechanism": "warps", "num_comm_sms": 0, "num_stages": 4} | (chosen or {}) | given
    sources = {name: "command-line" if name in given else "auto" for name in options}
    return layer_row("qkv", tokens, {"fused": fused_ms, "serial": 9.0}, options=options, option_sources=sources)


def study_of(*rows):
    [study] = find_studies({"run": make_results(*rows)})
    return study


def mechanisms(tokens, warps_ms, sms_ms):
    sms = row_with(sms_ms, tokens, {"num_comm_sms": 19, "num_stages": 3}, mechanism="sms")
    return [row_with(warps_ms, tokens, mechanism="warps"), sms]


def test_a_layers_sentence_names_the_winning_option_by_tokens():
    study = study_of(*mechanisms(8, 1.0, 2.0), *mechanisms(256, 1.0, 2.0), *mechanisms(4096, 3.0, 2.0))
    assert layer_sentences(study, 8) == [
        "qkv: fused at 8 to 4096. Fusing pays from 8 tokens. "
        "Fused is fastest with mechanism=warps at 8 to 256, mechanism=sms at 4096."
    ]


SMS = {"mechanism": "sms"}


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (mechanisms(256, 1.0, 1.001), "mechanism=warps (tied)"),
        ([row_with(1.0), row_with(2.0, chosen=SMS, num_comm_sms=8)], "mechanism=warps"),
        ([row_with(2.0), row_with(1.0, chosen=SMS, num_comm_sms=8)], "mechanism=sms num_comm_sms=8"),
        ([row_with(2.0, rejoin=True, block_m=64), row_with(1.0, rejoin=False, block_m=64)], "rejoin=false"),
        ([row_with(2.0, num_stages=3), row_with(1.0)], "num_stages=4"),
        ([row_with(2.0, num_stages=3), row_with(1.0, num_stages=3)], ""),
    ],
)
def test_only_the_options_that_were_swept_are_named(rows, options):
    assert [entry.options for entry in study_of(*rows).entries] == [options]


def test_a_bare_shapes_line_names_it():
    bare = {"model": None, "label": None}
    table = shape_table(study_of(*(row.model_copy(update=bare) for row in mechanisms(256, 2.0, 1.0))))
    assert dict(zip(table.headings, *table.rows, strict=True))["fused", "fastest with"] == "mechanism=sms"


def test_the_page_names_it_below_the_winner(tmp_path):
    rows = [row.model_copy(update={"link": "none"}) for row in mechanisms(256, 2.0, 1.0)]
    page = render_page([study_of(*rows)], {"run": make_results(*rows)}, {"run": tmp_path})
    assert 'fused <small>9.00×</small><small class="options">mechanism=sms</small>' in page
