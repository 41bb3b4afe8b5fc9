"""What a worker is told to do."""

from dataclasses import asdict, dataclass, field
from typing import Any

from agg.plan.job import Job
from agg.plan.peak import MaxClock
from agg.sweep.output import Output


@dataclass(frozen=True)
class Order:
    job: Job
    output: Output
    invocation: dict[str, Any] = field(default_factory=dict)  # see `agg.records.invocation`
    max_clock: MaxClock | None = None
    record_hosts: bool = False

    def collective_part(self) -> dict[str, Any]:
        """What must be the same on every rank, under names that a refusal can use."""
        job = self.job
        facts = {name: getattr(job, name) for name in ("op", "dtype", "placement", "world", "trace")}
        facts |= {"link": job.link.name, "impls": ",".join(job.impls), **asdict(job.method)}
        facts["shapes"] = ",".join(str(row.shape) for row in job.rows)
        facts |= {f"{name} of {row.shape}": given.value for row in job.rows for name, given in row.given.items()}
        # The ids hold the variants, and each value of an option that is swept.
        return facts | {"rows": ",".join(row.id for row in job.rows)}
