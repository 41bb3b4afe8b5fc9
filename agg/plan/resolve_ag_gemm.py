"""Frozen options for a row of all-gather + GEMM."""

from typing import Any

from agg.errors import BadInput
from agg.plan.defaults import default_options
from agg.plan.device import DeviceSpec
from agg.plan.job import Job, RowRequest
from agg.plan.options import MAX_TILE_ELEMENTS, KernelOptions, tile_shared_bytes
from agg.plan.shapes import Shape


def resolve_ag_gemm(job: Job, request: RowRequest, device: DeviceSpec) -> tuple[KernelOptions, dict[str, str]]:
    fixed: dict[str, Any] = {name: given.value for name, given in request.given.items() if given.value != "auto"}
    link = job.link_for(request.shape)
    values: dict[str, Any] = default_options(request.shape, job.world, link, device, fixed) | fixed
    options = KernelOptions(**values)
    _check_split(job, request, options, device)
    _check_tile(request.shape, options, device)
    options.check_split_tiles(request.shape.shard_bytes(job.world))
    sources = dict.fromkeys(values, "default") | {"num_comm_sms": "auto"}
    sources |= {name: given.source if name in fixed else "auto" for name, given in request.given.items()}
    return options, sources


def _check_split(job: Job, request: RowRequest, options: KernelOptions, device: DeviceSpec) -> None:
    most = device.sm_count - 1
    has = f"{device.name} has {device.sm_count}"
    if job.placement == "shared":
        has = f"each of {job.world} ranks has {device.sm_count} on this GPU"
    budget, intra = request.given.get("num_comm_sms"), request.given.get("num_intra_comm_sms")
    if budget and budget.value != "auto":
        if not 1 <= options.num_comm_sms <= most:
            role = "copy" if options.num_comm_sms == 0 else "compute"
            raise BadInput(
                f"{budget.origin} leaves no SM to {role}: {has}. Use 1 to {most}, or auto.{budget.remedy}"
            )
        if intra and options.num_intra_comm_sms > options.num_comm_sms:
            raise BadInput(
                f"{intra.origin} is more than the budget that {budget.origin} gives shape {request.shape}. "
                f"Use 0 to {options.num_comm_sms}, or raise the budget."
            )
    elif intra and options.num_intra_comm_sms > most:
        raise BadInput(f"{intra.origin} leaves no SM to compute: {has}. Use 0 to {most}.")


def _check_tile(shape: Shape, options: KernelOptions, device: DeviceSpec) -> None:
    tile = f"Shape {shape}: a {options.block_m}x{options.block_n}x{options.block_k} tile"
    needed = tile_shared_bytes(options.block_m, options.block_n, options.block_k, options.num_stages, device.arch)
    if needed > device.shared_bytes:
        raise BadInput(
            f"{tile} with num_stages = {options.num_stages} needs {needed:,} bytes of shared memory, and "
            f"{device.name} has {device.shared_bytes:,}. Use fewer stages or a smaller tile."
        )
    most_sums = MAX_TILE_ELEMENTS * options.num_warps // 8
    if options.block_m * options.block_n > most_sums:
        raise BadInput(
            f"{tile} does not fit the registers of {options.num_warps} warps. "
            f"Keep block_m × block_n at most {most_sums}."
        )
