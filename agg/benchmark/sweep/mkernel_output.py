"""A sweep's output as mKernel's benchmark has it: a file that is merged by size, and a reference to pass."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agg.benchmark.plan.job import Job
from agg.benchmark.plan.resolve import PlannedRow
from agg.benchmark.records import mkernel, store
from agg.benchmark.records.planned import planned_record
from agg.benchmark.records.results import Results, Row
from agg.benchmark.report.comparison import DEFAULT_THRESHOLD, compare, differences
from agg.benchmark.report.console import print_note, print_report, printable
from agg.benchmark.report.grid import as_text
from agg.benchmark.report.table import print_results
from agg.benchmark.sweep.output import Output, Unsaved
from agg.errors import BadInput
from agg.files import check_output, write_atomically


@dataclass(frozen=True)
class MkernelOutput(Output):
    path: Path | None
    reference: Results | None  # read beforehand, since it may be the file at `path`

    def check(self, jobs: Sequence[Job], rows: Sequence[PlannedRow], device: str) -> None:
        [job] = jobs
        if self.path:
            check_output(self.path, overwrite=True, flag="--save-json")
            self._earlier(self.path, planned_record(job, rows[0]), device)

    def save(self, results: Results, whole: bool) -> None:
        row = results.rows[-1]
        if self.path and row.status == "ok":
            device = results.environment["device"]
            earlier = self._earlier(self.path, row, device)
            document = mkernel.merge(earlier, results)
            write_atomically(self.path, (json.dumps(document, indent=4) + "\n").encode(), overwrite=True)

    def report(self, results: Results) -> bool:
        print_results(results)
        if self.path and any(row.status == "ok" for row in results.rows):
            print_note(f"Saved {self.path}")
        if self.reference is None:
            return True
        found = compare(self.reference, results, DEFAULT_THRESHOLD, ["fused"], use_samples=False)
        print_report("\n" + as_text(found.parts))
        return not found.regressed

    @staticmethod
    def _earlier(path: Path, new: Row, device: str) -> dict[str, Any]:
        op, placement, link, world = new.op, new.placement, new.link, new.world
        if not os.path.exists(path):
            return {}
        document = store.read_document(path)
        if not mkernel.is_mkernel(document):
            raise BadInput(f"{path} is not in mKernel's format, and would be lost. Choose another --save-json.")
        for row in store.interpret(document, path).rows[:1]:
            if row.op != op:
                raise BadInput(
                    f"{path} holds times of {row.op}, and this run's are of {op}. Choose another --save-json."
                )
            if (row.placement, row.link, row.world) != (placement, link, world):
                raise BadInput(
                    f"{path} holds times from placement {row.placement}, link {row.link}, world {row.world}, "
                    f"which do not mix with this run's {placement}, {link}, {world}. Choose another --save-json."
                )
            if changes := differences(mkernel.expert_facts(row), mkernel.expert_facts(new)):
                raise BadInput(f"{path} holds times of another layer: {changes[0]}. Choose another --save-json.")
        if document.get("device", device) != device:
            raise BadInput(
                f"{path} holds times from {document['device']}, which do not mix with those from {device}. "
                "Choose another --save-json."
            )
        return document


class CheckOnly(Unsaved):
    """For `--mode check`, whose single cold time is not worth showing."""

    def report(self, results: Results) -> bool:
        for row in results.rows:
            comm_ctas = (row.launched or {}).get("comm_ctas")
            outcome = f"failed: {row.error}" if row.error else f"ok, rel_error {row.rel_error:.1e}"
            print_report(printable(f"M={row.m} on {row.placement}, {comm_ctas} comm SMs: {outcome}") + "\n")
        return True
