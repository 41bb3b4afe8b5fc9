import json
from dataclasses import dataclass
from typing import ClassVar

from agg.benchmark.plan.job import Job

# Each guard's function, and the modules of agg.kernels that call it.
GUARDS = {
    "buffer": (
        "wait_for_buffer", "portable.gather", "portable.copy_engine", "portable.gemm_rs",
        "portable.gemm_ar.one_shot",
    ),
    "rows": ("acquire_rows", "portable.compute_role", "portable.gather", "portable.gemm_ar.two_shot"),
    "cells": ("acquire_cells", "portable.gemm_rs", "portable.gemm_ar.two_shot"),
    "row-of-cells": ("acquire_row_of_cells", "portable.gemm_ar.one_shot"),
    "tokens": ("acquire_tokens", "portable.moe.dispatch_gemm"),
    "lineup": ("acquire_lined_up",),  # only sm90 has it
    "panels": ("acquire_panel", "portable.moe.sum_role"),
    "inbox": ("is_missing", "portable.inbox"),
    "offers": ("acquire_offers", "portable.gather"),
    "landing": ("wait_for_landings", "portable.put_role"),
    "puts": ("wait_for_puts", "portable.push_role"),
}  # fmt: skip
# These wait only in a call that repeats a buffer.
BUFFER_GUARDS = ("buffer", "landing")
OPERATORS = ("ag-gemm", "gemm-rs", "gemm-ar", "moe", "gather", "chosen-rows")


class Tally:
    path = None

    def conclude(self, tally):
        print(json.dumps(tally))
        return not tally["wrong_elements"]


@dataclass(frozen=True)
class Stress:
    output: ClassVar[Tally] = Tally()

    job: Job
    calls: int
    seed: int
    without: str | None
    absent: int | None
    operators: tuple[str, ...]  # a call is any of them, with the same chance
    options: dict[str, object]  # in place of random ones
    backends: tuple[str, ...]  # by rank, and round again

    def collective_part(self):
        return {}


def load_driver():
    from tests.stress.calls import run

    return run
