import json
import re
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agg.benchmark.records.results import Results
from agg.benchmark.report.answer.studies import find_studies
from agg.benchmark.report.answer.terminal import answer_parts
from agg.benchmark.report.grid import as_text
from agg.benchmark.report.html import charts
from agg.benchmark.report.html.page import render_page
from tests.benchmark.plan.test_nccl_log import CURRENT
from tests.benchmark.records.samples import FORMAT_1, make_results, make_row
from tests.benchmark.report.model_runs import block_rows, layer_row
from tests.cli.invoke import invoke, invoke_without_torch
from tests.cli.test_plot import save
from tests.commands import ROOT


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = [], [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data + " "


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_terminal_gets_the_answer_and_what_it_rests_on():
    status, out, _ = invoke("report", save("run.json", *block_rows(link="nvlink4")))
    assert status == 0
    # The estimate: twice 0.5 ms of gemm, with 45.8 and 43.8 µs for 8.192 MB on the published curve.
    assert "8 4096 10.00 7.500 1.33 25.0 1.09" in lines(out)
    for wanted in ("attention and norms do not", "peers are a model", "is an estimate", "aiconfigurator", "padded"):
        assert wanted in out


@pytest.mark.parametrize("op", ["ag-gemm", "moe"])
@pytest.mark.parametrize(("family", "guessed"), [("novel", True), ("mixtral", False)])
def test_a_reader_learns_that_a_models_layers_were_guessed(op, family, guessed):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8}
    experts = {"num_local_experts": 8, "num_experts_per_tok": 2}
    Path("config.json").write_text(json.dumps({"model_type": family, **sizes, **experts}))
    plan = invoke("sweep", "--model", "config.json", "--op", op, "--placement", "cpu", "--dry-run").out
    timed = {"status": "ok", "timings": make_row().timings}
    rows = [row.model_copy(update=timed) for row in Results.model_validate_json(plan).rows]
    top, _, rest = invoke("report", save("run.json", *rows)).out.partition("\n\n")
    caution = (
        "The layers of novel are a guess. agg does not know the family 'novel'. agg takes each block to have "
        "8 heads of 64, 8 KV heads, and an MLP with a gate and width 2048."
    )
    assert ("layers are a guess" in top, rest.count(caution), "guess" in rest) == (guessed, guessed, guessed)


@pytest.mark.slow
def test_the_published_runs_get_a_page_with_timelines_that_fetches_nothing_and_needs_no_torch(tmp_path):
    runs = [ROOT / "results" / name for name in ("portable.json", "split.json")]
    done = invoke_without_torch("report", *runs, "--out", "report.html", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    page = Page("report.html")
    kinds = {address.partition(";")[0] for address in page.addresses if not address.startswith("#")}
    assert (kinds, {"script", "link"} & set(page.tags)) == ({"data:image/svg+xml", "data:image/png"}, set())
    order = ["saved per step", "Which kernel", "Speedup against tokens", "Limit ratio", "Timelines", "Environment"]
    assert sorted(order, key=page.text.index) == order


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_files_text_stays_text():
    text = "<script>{{ 1 }}\x1b$\\x$" + '"><b>' * 70
    row = layer_row(
        text, 8, {"fused": 2.0, "serial": 3.0, "gemm": 1.0, text: 1.0}, model=text, skipped={text: text}
    )
    run = save("<i>.json", row, device=text)
    assert invoke("report", run, "--out", "report.html").status == 0
    page = Page("report.html")
    assert not {"script", "i"} & set(page.tags) and page.tags.count("b") == 1
    assert r"<script>{{ 1 }}\x1b" in page.text and "\x1b" not in invoke("report", run).out


def test_without_a_link_there_are_times_and_no_advice():
    run = save("run.json", *block_rows(placement="shared", link="none", link_bytes_per_s=None))
    assert invoke("report", run, "--out", "report.html").status == 0
    for text in (invoke("report", run).out, Page("report.html").text):
        assert "7.500" in text and "no link between them" in text
        assert not re.search("fusing|saves time|limit ratio", text, re.IGNORECASE)


def test_several_files_are_side_by_side_under_names_that_differ():
    out = invoke("report", save("a/run.json", *block_rows()), save("b/run.json", *block_rows())).out
    assert out.startswith("Side by side: one block, forward\n  A: a/run.json")
    assert "8 4096 7.500 1.33 7.500 1.33 1.00" in lines(out)


def test_a_users_log_gives_the_estimate_and_one_that_fits_no_row_a_warning():
    Path("mine.log").write_text(CURRENT)
    # 16 MiB take the log's four ranks 62.91 µs.
    four, eight = (save(f"{world}.json", make_row(m=8192, k=1024, world=world)) for world in (4, 8))
    _, out, err = invoke("report", four, "--nccl-log", "mine.log")
    assert (" 1.06\n" in out, "time from mine.log" in out, err) == (True, True, "")
    assert invoke("report", four, "--nccl-log", "mine.log", "--out", "report.html").status == 0
    assert Path("report.html").read_text().count("<td>1.06</td>") == 2  # the answer, and the sweep's table
    _, out, err = invoke("report", eight, "--nccl-log", "mine.log")
    assert "estimate" not in out and "all_gather on 4 ranks is not used" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dry.json"], "dry.json has no row that timed a GEMM"),
        (["--out", "old.html"], "old.html exists"),
        (["--out", "dry.json", "--force"], "End its name in .html"),
        (["--nccl-log", "old.html"], "old.html has no row with a bus bandwidth"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(arguments, message):
    Path("old.html").write_text("mine")
    before = Path(save("dry.json", make_row({}, status="planned"))).read_text()
    status, _, err = invoke("report", FORMAT_1, *arguments)
    assert (status, message in err) == (2, True)
    assert (Path("old.html").read_text(), Path("dry.json").read_text()) == ("mine", before)


IMPLS = st.dictionaries(
    st.sampled_from(["fused", "serial", "gemm", "gather", "mine"]), st.sampled_from([1e-6, 1, 1e6])
)
ROWS = st.builds(
    layer_row,
    st.sampled_from(["qkv", "mlp-down", "experts"]),
    st.sampled_from([1, 64]),
    IMPLS,
    world=st.sampled_from([1, 8]),
    op=st.sampled_from(["ag-gemm", "gemm-rs", "wgrad", "gather", "newer"]),
    phase=st.sampled_from([None, "forward", "weight-gradient"]),
    model=st.sampled_from([None, "tiny"]),
    label=st.sampled_from([None, "tiny qkv"]),
    blocks=st.sampled_from([None, 1, 3]),
    link=st.sampled_from(["nvlink4", "none"]),
    status=st.sampled_from(["ok", "ok", "failed", "planned"]),
)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(ROWS, max_size=8))
def test_any_mix_of_rows_gets_an_answer_in_which_the_best_choice_never_loses(rows):
    runs = {"a": make_results(*rows), "b": make_results(*rows[::2])}
    studies = find_studies(runs)
    totals = [total for study in studies if study.model for name in study.passes for total in study.totals(name)]
    assert all(total.saved_ms is None or total.saved_ms >= 0 for total in totals)
    with mock.patch.object(charts, "export", return_value=[("svg", b"")]):
        page = render_page(studies, runs, dict.fromkeys(runs, Path()))
    assert not re.search(r"\b(None|nan|inf)\b", page + as_text(answer_parts(studies)))
