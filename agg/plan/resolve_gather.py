"""Frozen options for a row of the gather alone."""

from dataclasses import fields
from typing import Any

from agg.errors import BadInput
from agg.plan.defaults import gather_chunk_kib
from agg.plan.device import DeviceSpec
from agg.plan.job import Job, RowRequest
from agg.plan.names import ELEMENT_BYTES
from agg.plan.options import GatherOptions
from agg.plan.problem import Winner
from agg.plan.variants import VARIANTS

_NAMES = [field.name for field in fields(GatherOptions)]


def resolve_gather(
    job: Job, request: RowRequest, device: DeviceSpec, winner: Winner | None
) -> tuple[GatherOptions, dict[str, str]]:
    variant = VARIANTS[str(request.variant)]
    for name, given in request.given.items():
        if name not in _NAMES:
            raise BadInput(f"{given.origin} does not apply to the gather alone. Use only {' and '.join(_NAMES)}.")
    if variant.selects and job.link.nodes > 1:
        raise BadInput(f"Variant {request.variant} gathers within one node only. Use --variant default.")
    stated = {name: value for name in _NAMES if (value := getattr(variant, name))}
    fixed: dict[str, Any] = {name: given.value for name, given in request.given.items() if given.value != "auto"}
    ctas = (stated | fixed).get("num_comm_sms", device.sm_count)
    if variant.num_comm_sms not in (None, ctas):
        raise BadInput(
            f"Variant {request.variant} runs on {variant.num_comm_sms} SM, against "
            f"{request.given['num_comm_sms'].origin}. Leave that out, or use --variant default."
        )
    if not 1 <= ctas <= device.sm_count:
        raise BadInput(
            f"{request.given['num_comm_sms'].origin} is out of range: a rank has {device.sm_count} SMs. "
            f"Use 1 to {device.sm_count}, or auto."
        )
    chunk_kib = gather_chunk_kib(request.shape.m * request.shape.k * ELEMENT_BYTES, ctas)
    sources = {"num_comm_sms": "auto", "chunk_kib": "default"} | dict.fromkeys(stated, "variant")
    sources |= {name: request.given[name].source for name in fixed}
    return GatherOptions(ctas, (stated | fixed).get("chunk_kib", chunk_kib)), sources
