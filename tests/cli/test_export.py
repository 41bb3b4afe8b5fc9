import csv
import io
import json
from pathlib import Path

import pytest

from agg.benchmark.records import store
from tests.benchmark.records.samples import make_results, make_row
from tests.cli.invoke import invoke


def export(*flags, rows=(), **environment):
    store.save(make_results(*rows, **environment), Path("run.json"), overwrite=True)
    return invoke("export", "run.json", *flags)


def lines(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_csv_has_a_line_per_row_with_its_set_up_options_and_figures():
    assert export("--out", "run.CSV", rows=[make_row(), make_row(status="failed", error='a, "b"')]).status == 0
    good, failed = lines(Path("run.CSV").read_text())
    wanted = {"placement": "solo", "link": "7GB/s", "device": "Some GPU", "num_comm_sms": "8", "comm_ctas": "8"}
    wanted |= {"fused_median_ms": "2.5", "fused_low_ms": "1.25", "fused_tflops": "6.4", "limit_ratio": "1.25"}
    assert {name: good[name] for name in wanted} == wanted
    assert (failed["status"], failed["error"], failed["fused_median_ms"]) == ("failed", 'a, "b"', "")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@a", " =1"])
def test_no_text_becomes_a_formula_and_negative_numbers_stay_numbers(text):
    [line] = lines(export(rows=[make_row({"fused": 1.0, "gemm": 1.5, text: 1.0}, id=text)], device=text).out)
    assert (line["id"], line["device"], line[f"'{text}_median_ms"]) == (f"'{text}", f"'{text}", "1.0")
    assert line["exposed_comm_ms"] == "-0.5"


def test_markdown_has_the_sweeps_tables_under_their_set_up():
    assert export("--out", "run.md").status == 0
    text = Path("run.md").read_text()
    assert "placement solo, link 7GB/s" in text
    assert (
        "| 8000x1000x1000 | 8 | 2.500 | 1.000 | 2.200 | 3.250 | 1.25 | 1.30 | no difference | 1.00 | 1.7e-03 | ok |"
        in text
    )


def test_mkernels_files_export_too():
    Path("theirs.json").write_text(json.dumps({"sizes": [4096], "nccl_ms": [0.5], "world_size": 16}))
    [line] = lines(invoke("export", "theirs.json").out)
    assert (line["n"], line["serial_median_ms"]) == ("256", "0.5")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out run.xlsx", "End it in .csv or .md"),
        ("--out old.csv", "--force"),
        ("--out run.json --format csv --force", "is the file being exported"),
        ("--format html", "Use one of: csv, markdown"),
    ],
)
def test_nothing_is_overwritten_or_guessed(flags, message):
    Path("old.csv").write_text("mine")
    status, _, err = export(*flags.split())
    assert (status, message in err, Path("old.csv").read_text()) == (2, True, "mine")


def test_several_files_make_one_table_that_names_each_rows_file():
    store.save(make_results(make_row(model="m", tokens=7999), device="Other"), Path("=b.json"), overwrite=False)
    table = lines(export("=b.json").out)
    assert [(line["file"], line["device"], line["padded_tokens"]) for line in table] == [
        ("run.json", "Some GPU", ""),
        ("'=b.json", "Other", "1"),
    ]
    headings = [line for line in export("=b.json", "--format", "md").out.splitlines() if line.startswith("#")]
    assert headings == ["## run.json", "## =b.json"]
    assert export("=b.json", "--out", "=b.json", "--format", "csv", "--force").status == 2
