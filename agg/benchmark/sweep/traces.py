"""Saving a row's trace and its timeline beside the results file."""

from collections.abc import Sequence
from pathlib import Path

from agg.benchmark.records.results import Row, TraceSummary
from agg.benchmark.records.trace import Span, dump_trace
from agg.benchmark.report.bound import bound_of, time_shares
from agg.benchmark.report.labels import setup_of
from agg.files import check_output, write_atomically


def trace_path(results_file: Path, row_id: str) -> Path:
    return results_file.with_name(f"{results_file.stem}-traces") / f"{row_id}.json"


def save_trace(row: Row, spans: Sequence[Span], device: str, results_file: Path) -> Row:
    """Returns the row with its trace's summary."""
    from agg.benchmark.report.plots.timeline import render_timeline  # matplotlib is slow to import

    path, setup = trace_path(results_file, row.id), setup_of(row, device)
    summary = TraceSummary(
        file=f"{path.parent.name}/{path.name}",
        bound=bound_of(row, spans),
        sm_time_shares=time_shares(spans),
    )
    row = row.model_copy(update={"trace": summary})
    check_output(path, overwrite=True)
    write_atomically(path, dump_trace(spans, f"{row.shape}: {setup.one_line}"), overwrite=True)
    for extension, image in render_timeline(setup, row, spans, formats=("png",)):
        write_atomically(path.with_suffix(f".{extension}"), image, overwrite=True)
    return row
