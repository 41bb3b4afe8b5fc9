"""What the tuner's workers are told to do."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from agg.plan.job import Job
from agg.plan.space import Space
from agg.sweep.order import job_facts
from agg.tune.journal import TuningFile


@dataclass(frozen=True)
class TuneOrder:
    driver: ClassVar[str] = "agg.tune.driver:run_tuning"

    job: Job
    output: TuningFile
    space: Space
    budget_s: float = math.inf
    invocation: dict[str, Any] = field(default_factory=dict)
    # Rank 0 makes this file to have its launcher start the workers again.
    restart_flag: Path | None = None

    def collective_part(self) -> dict[str, Any]:
        return job_facts(self.job) | {"the space": self.space.as_text(), "the budget": str(self.budget_s)}
