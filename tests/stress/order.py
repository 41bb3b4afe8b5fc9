import json
from dataclasses import dataclass
from typing import ClassVar

from agg.benchmark.plan.job import Job

# Each guard's module in agg.kernels, and its function there.
GUARDS = {
    "shard": ("portable.gather_role", "wait_for_shard"),
    "readers": ("portable.gather_role", "wait_for_readers"),
    "partial": ("portable.gemm_rs", "acquire_tile"),
    "landing": ("portable.put_role", "wait_for_landing"),
    "forward": ("portable.gather_role", "wait_for_forward"),
}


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
    scatters: bool

    def collective_part(self):
        return {}


def load_driver():
    from tests.stress.calls import run

    return run
