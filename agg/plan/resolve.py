"""From a job and a device to frozen options for every row, before any of them runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from agg.errors import BadInput
from agg.plan.device import DeviceSpec
from agg.plan.job import Job, RowRequest
from agg.plan.links import Link
from agg.plan.memory import check_memory
from agg.plan.operators import OPERATORS
from agg.plan.options import GatherOptions, LaunchOptions
from agg.plan.problem import Winner
from agg.plan.shapes import Shape

# The tuning cache's winners, by the text of their shape.
Tuned = Mapping[str, Winner]


@dataclass(frozen=True)
class PlannedRow:
    id: str
    shape: Shape
    dtype: str
    variant: str | None
    label: str | None
    link: Link
    options: LaunchOptions | GatherOptions
    option_sources: dict[str, str]


def plan_rows(
    job: Job, device: DeviceSpec, host_bytes: int | None, tuned: Tuned | None = None
) -> tuple[PlannedRow, ...]:
    """`device` is one rank's part. With `host_bytes` of None, memory is not checked."""
    device.check_supported()
    if device.sm_count < 2:
        raise BadInput(f"World size {job.world} leaves each rank under 2 SMs of {device.name}. Use fewer ranks.")
    for request in job.rows:
        if host_bytes is not None:
            check_memory(job, request.shape, device.memory_bytes, host_bytes)
        _check_link_time(job, request.shape)
    return tuple(_plan_row(job, row, device, (tuned or {}).get(str(row.shape))) for row in job.rows)


def _plan_row(job: Job, row: RowRequest, device: DeviceSpec, winner: Winner | None) -> PlannedRow:
    row = replace(row, given={name: given.on(device.arch) for name, given in row.given.items()})
    resolved = OPERATORS[job.op].resolve.load()(job, row, device, winner)
    return PlannedRow(row.id, row.shape, job.dtype, row.variant, row.label, job.link_for(row.shape), *resolved)


def _check_link_time(job: Job, shape: Shape) -> None:
    if link_s := job.link_for(shape).paced_s(shape.gathered_bytes(job.op, job.dtype) / job.world, job.world):
        # One round crosses the link once per implementation, and the host waits for whole rounds.
        round_s = link_s * len(job.impls)
        way = f"a {job.link.name} link" + (" and the network" if job.link.nodes > 1 else "")
        if round_s > job.method.timeout_s:
            raise BadInput(
                f"Shape {shape} takes {link_s:,.1f} s to cross {way}, too long for a timeout of "
                f"{job.method.timeout_s:g} s. Use a faster link, or a --timeout above {round_s + 1:.0f}."
            )
