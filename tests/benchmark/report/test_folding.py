"""A sweep's tables in a terminal of 120 columns."""

from agg.benchmark.records.results import Results
from agg.benchmark.report.folding import fold
from agg.benchmark.report.grid import Grid, as_markdown, as_text
from agg.benchmark.report.table import print_results, summarise
from tests.benchmark.records.samples import make_results
from tests.benchmark.report.model_runs import timing
from tests.cli.invoke import invoke

NAMING = [("M",), ("layer",)]
GRID = Grid(
    [*NAMING, ("a", "ms"), ("b", "ms"), ("best",)],
    [["8", "-", "1.25", "2.50", "a"], ["16", "qkv", "3.75", "3.50", "b"], ["32", "qkv", "5.00", "7.50", "a"]],
)


def folded(width):
    return fold(GRID, NAMING, ("layer",), width)


def test_a_table_that_fits_stays_whole():
    assert folded(27) == [GRID]


def test_a_wider_one_names_each_layer_above_its_rows():
    assert as_text(folded(26)).splitlines() == [
        "       a     b",
        "M     ms    ms  best",
        "--------------------",
        "others:",
        "8   1.25  2.50     a",
        "qkv:",
        "16  3.75  3.50     b",
        "32  5.00  7.50     a",
    ]


def test_then_its_columns_are_shared_among_tables_that_each_name_the_rows():
    assert [part.rows[1] for part in folded(19)] == [["16", "3.75"], ["16", "3.50", "b"]]


def test_where_no_split_would_fit_there_is_none():
    assert [part.rows[1] for part in folded(7)] == [["16", "3.75", "3.50", "b"]]


def test_a_models_training_sweep_fits_and_keeps_every_figure(capsys):
    flags = "--model llama3-70b --op ag-gemm,gemm-rs --world 8 --tokens 1,8k --backward --placement solo --dry-run"
    planned = Results.model_validate_json(invoke("sweep", *flags.split()).out).rows
    times_ms = {"fused": 0.02, "gemm": 0.007, "reduce-scatter": 0.012, "serial": 0.018, "pipelined": 0.018}
    measured = {"status": "ok", "rel_error": 0.0025, "peak_tflops": 989.0, "flags": ["clocks differ", "throttled"]}
    measured["timings"] = {impl: timing(ms) for impl, ms in times_ms.items()}
    run = make_results(*(row.model_copy(update=measured) for row in planned))
    print_results(run)
    text, whole = capsys.readouterr().out, summarise(run)
    assert max(len(line) for line in text.splitlines() if line.startswith("--")) <= 120
    assert all(cell in text for part in whole if isinstance(part, Grid) for row in part.rows for cell in row)
    assert "\nllama3-70b attention-output input-gradient:\n" in text
    assert "| llama3-70b attention-output input-gradient |" in as_markdown(whole)
