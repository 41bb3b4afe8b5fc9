"""What a worker is told to do."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

from agg.benchmark.guests.blame import Blame
from agg.benchmark.placements.peak import MaxClock
from agg.benchmark.plan.job import Job
from agg.benchmark.sweep.output import Output

# Takes an order and a fabric, and returns the results.
Driver = Callable[[Any, Any], Any]
# Imports a driver. Only a worker calls it, once the placement has settled whether kernels are interpreted.
DriverLoader = Callable[[], Driver]


class Destination(Protocol):
    """Only rank 0 uses it."""

    @property
    def path(self) -> Path | None: ...

    def conclude(self, results: Any, /) -> bool:
        """Tell the user how it went. False asks for exit status 1."""

    def stopped(self) -> None:
        """Tell the user what is left of a run that saved something and then ended early."""


class Work(Protocol):
    @property
    def job(self) -> Job: ...

    @property
    def output(self) -> Destination: ...

    def collective_part(self) -> dict[str, Any]:
        """What must be the same on every rank, under names that a refusal can use."""


@dataclass(frozen=True)
class Order:
    jobs: tuple[Job, ...]  # the whole sweep
    output: Output
    invocation: dict[str, Any] = field(default_factory=dict)  # see `agg.benchmark.records.invocation`
    max_clock: MaxClock | None = None
    record_hosts: bool = False
    measures_pairs: bool = False  # whether the environment gets the link between each pair of ranks
    stage: int = 0  # which of `stages` these workers run
    continues: bool = False  # whether earlier workers of this command have saved rows
    blames: tuple[Blame, ...] = ()  # of the guests that ended earlier workers

    @property
    def stages(self) -> list[list[Job]]:
        """The jobs by the workers that they need: one set for each world, or on solo one process for all."""
        return [list(jobs) for _, jobs in groupby(self.jobs, lambda job: job.processes)]

    @property
    def job(self) -> Job:
        """The one that the workers start with."""
        return self.stages[self.stage][0]

    def collective_part(self) -> dict[str, Any]:
        facts = job_facts(self.jobs[0])
        for number, job in enumerate(self.jobs[1:], 2):
            facts |= {f"{name} in part {number}": value for name, value in job_facts(job).items()}
        return facts


def job_facts(job: Job) -> dict[str, Any]:
    facts = {name: getattr(job, name) for name in ("op", "dtype", "placement", "world", "trace", "tuned", "energy")}
    facts |= {"link": job.link.name, "nodes": job.link.nodes, "impls": ",".join(job.impls), **asdict(job.method)}
    facts["link latency"] = job.link.latency_us
    facts["shapes"] = ",".join(str(row.shape) for row in job.rows)
    facts |= {f"{name} of {row.shape}": str(given.value) for row in job.rows for name, given in row.given.items()}
    facts |= {f"routing of {row.id}": row.routing.digest for row in job.rows if row.routing}
    # The ids hold the variants, and each value of an option that is swept.
    return facts | {"rows": ",".join(row.id for row in job.rows)}
