"""What the tuner's workers are told to do."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agg.benchmark.plan.job import Job
from agg.benchmark.sweep.order import job_facts
from agg.benchmark.tune.journal import TuningFile
from agg.benchmark.tune.space import Space


@dataclass(frozen=True)
class TuneOrder:
    job: Job
    output: TuningFile
    space: Space
    budget_s: float = math.inf
    invocation: dict[str, Any] = field(default_factory=dict)
    # Rank 0 makes this file to have its launcher start the workers again.
    restart_flag: Path | None = None

    def collective_part(self) -> dict[str, Any]:
        return job_facts(self.job) | {"the space": self.space.as_text(), "the budget": str(self.budget_s)}
