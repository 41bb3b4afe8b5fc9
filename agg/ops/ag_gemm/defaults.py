"""Values for the options that nobody gave, from the shape, the link's rate and the copy rate of an SM."""

import math
from dataclasses import replace
from typing import Any

from agg.config.backends import COPY_ENGINE
from agg.config.chunks import FEWEST_PUT_BYTES, MAX_PUTS, ceil_div
from agg.config.device import DeviceSpec
from agg.config.links import Link
from agg.config.option_values import accepted_values
from agg.config.problem import Problem
from agg.config.shape import Shape
from agg.config.tiles import MAX_TILE_ELEMENTS, most_split_parts
from agg.ops.estimate import COPY_BYTES_PER_US, GROUP_M, Estimate, copy_bytes_per_us
from agg.ops.tile_choice import candidate_tiles, tile_options

_SPLIT_PARTS = (2, 3, 4, 6)
_SHORT_TILE_US = 40
# A smaller gain from splitting is within the model's error.
_LEAST_SPLIT_GAIN = 0.005


def ag_gemm_defaults(problem: Problem, given: dict[str, Any]) -> dict[str, int]:
    choose = _fp8_options if problem.is_fp8 else default_options
    values = choose(problem.shape, problem.world, problem.link, problem.device, given)
    if given.get("mechanism") != COPY_ENGINE:
        return values
    # Tiles take one shard after another, so each goes in one copy.
    return values | {"num_comm_sms": 0, "stage_helpers": 0, "chunk_kib": copy_kib(problem.shard_bytes)}


def beside_copies(device: DeviceSpec) -> DeviceSpec:
    """The GEMM's part. The driver may make any copy with a kernel, which could not start on a full GPU."""
    return replace(device, sm_count=max(1, device.sm_count - 1))


def copy_kib(size_bytes: int) -> int:
    return min(ceil_div(size_bytes, 1024), int(accepted_values("chunk_kib")[-1]))


def default_options(
    shape: Shape, world: int, link: Link, device: DeviceSpec, given: dict[str, int]
) -> dict[str, int]:
    """Every option, each suited to those in `given` and to those chosen before it."""
    rate = link.expected_bytes_per_s / 1e6
    estimates = {
        tile: Estimate(shape, world, device.sm_count, rate, tile.block_m, tile.block_n)
        for tile in candidate_tiles(device, given)
    }
    tile, estimate = min(estimates.items(), key=lambda item: item[1].total_us)
    chunk_kib = given.get("chunk_kib", _chunk_kib(estimate, _comm_sms(estimate, COPY_BYTES_PER_US)))
    budget, intra = _budget(estimate, link, _comm_sms(estimate, copy_bytes_per_us(chunk_kib)), given)
    comm_ctas = min(max(1, budget if link.nodes > 1 else intra or budget), device.sm_count - 1)
    helpers = given.get("stage_helpers", _stage_helpers(estimate, comm_ctas))
    split_tiles, split_parts = _split(estimate, comm_ctas, helpers, chunk_kib, given)
    return {
        "num_comm_sms": budget,
        "num_intra_comm_sms": intra,
        "rejoin": True,
        "chunk_kib": chunk_kib,
        **tile_options(tile, device),
        "group_m": _group_m(estimate),
        "split_tiles": split_tiles,
        "split_parts": split_parts,
        "taper_parts": not estimate.follows_link or _trails_link(estimate),
        "stage_helpers": helpers,
        "lockstep": _in_lockstep(estimate),
    }


def _fp8_options(shape: Shape, world: int, link: Link, device: DeviceSpec, given: dict[str, int]) -> dict[str, int]:
    """FP8 moves as many bytes, and takes as long, as 16-bit operands with half the K."""
    halved = shape._replace(k=shape.k // 2)
    given = given | ({"block_k": given["block_k"] // 2} if "block_k" in given else {})
    values = default_options(halved, world, link, device, given)
    # Promoting takes a second accumulator. On Hopper the largest tile makes do with one for half of it.
    elements = values["block_m"] * values["block_n"]
    by_halves = device.arch == 90 and elements == MAX_TILE_ELEMENTS
    if not given.get("fast_accum") and elements >= MAX_TILE_ELEMENTS // 2 and not by_halves:
        values = default_options(halved, world, link, device, {"block_m": 128, "block_n": 128} | given)
        values["num_warps"] = 8
    return values | {"block_k": 2 * values["block_k"]}


def _comm_sms(estimate: Estimate, bytes_per_us: float) -> int:
    """Too few is a cliff. Too many costs little, since they rejoin, until they queue for the link."""
    few, in_step = estimate.sm_count <= 40, estimate.copy_share * estimate.sm_count
    ahead_of_gemm = max(2.5 * in_step, estimate.sm_count / 8)
    if few and not _in_lockstep(estimate):
        # Here spare ones were measured to cost more than they gain.
        ahead_of_gemm = 2 * math.ceil(0.75 * in_step)
    # SMs that get no tile of the own shard would only wait for the copy.
    ahead_of_gemm = max(ahead_of_gemm, estimate.sm_count - estimate.own_tiles)
    needed = estimate.link_bytes_per_us / bytes_per_us
    # A slow link's latency is hidden by few SMs, so it gets two to spare.
    filling_link = max(needed, min(needed + 2, 11))
    if estimate.follows_link:
        # Every moment that the link idles is then added to the call.
        filling_link += 2
    count = max(1, math.ceil(min(ahead_of_gemm, filling_link, estimate.sm_count // 2)))
    # Among few SMs, the others' tiles then make whole columns of half a group.
    return count // 4 * 4 if count > 4 and few else count


def _budget(estimate: Estimate, link: Link, pulling: int, given: dict[str, int]) -> tuple[int, int]:
    """num_comm_sms and num_intra_comm_sms, where `pulling` SMs would suit the link inside a node."""
    intra = given.get("num_intra_comm_sms", 0)
    if link.nodes == 1:
        return given.get("num_comm_sms", max(pulling, intra)), intra
    putting = max(1, pulling // 2)
    if math.isfinite(rate := link.expected_inter_bytes_per_s / 1e6):
        put_kib = max(FEWEST_PUT_BYTES, estimate.shard_bytes // MAX_PUTS) // 1024
        # Between two puts an SM also takes one in, which costs it about as much again as starting one.
        putting = min(math.ceil(rate / copy_bytes_per_us(put_kib // 2)) + 1, max(2, pulling))
    pulling = intra or (pulling if link.nodes < estimate.world else 0)
    budget = given.get("num_comm_sms", min(pulling + putting, max(estimate.sm_count // 2, intra + 1)))
    return budget, intra or max(0, min(budget - 1, round(budget * pulling / (pulling + putting))))


def _in_lockstep(estimate: Estimate) -> bool:
    """Few SMs reuse so little in L2 that the GEMM is bound by memory as soon as their tiles drift apart."""
    return estimate.sm_count <= 24


def _chunk_kib(estimate: Estimate, comm_ctas: int) -> int:
    """Large chunks copy faster, but all that is in flight arrives late for a GEMM that follows the link."""
    share_kib = estimate.shard_bytes // 1024 // comm_ctas
    if estimate.follows_link:
        wanted = min(share_kib // 3, 1024)
    else:
        # SMs that get no tile of the own shard wait for the first chunks.
        stalls = estimate.own_tiles + comm_ctas < estimate.sm_count and share_kib > 512
        wanted = min(share_kib // 2 if stalls else share_kib, 2048)
    return 1 << max(128, wanted).bit_length() - 1


def _group_m(estimate: Estimate) -> int:
    """Tall groups reuse the weight in L2, but a group's later waves can start only once all of it is there."""
    return GROUP_M // 2 if _trails_link(estimate) else GROUP_M


def _trails_link(estimate: Estimate) -> bool:
    """Whether the last rows to arrive leave whole waves of tiles to do."""
    waves = GROUP_M * ceil_div(estimate.shape.n, estimate.block_n) / estimate.sm_count
    return estimate.follows_link and waves > 2


def _stage_helpers(estimate: Estimate, comm_ctas: int) -> int:
    """The link is idle until the shard is staged. SMs with no tile of the own shard help at no cost."""
    others = estimate.sm_count - comm_ctas
    gathered_us = estimate.shard_bytes / COPY_BYTES_PER_US / comm_ctas + estimate.link_us
    if gathered_us > 0.8 * estimate.busy_us:
        return others
    hurried = 4 * comm_ctas if gathered_us > 0.65 * estimate.busy_us else 0
    return min(others, max(others - estimate.own_tiles, hurried))


def _split(
    estimate: Estimate, comm_ctas: int, helpers: int, chunk_kib: int, given: dict[str, int]
) -> tuple[int, int]:
    """How many of the last tiles to split, and into how many parts."""
    most = most_split_parts(estimate.block_m, estimate.block_n, estimate.shard_bytes)
    if "split_tiles" in given or "split_parts" in given:
        parts = given.get("split_parts", 2 if given.get("split_tiles", 0) <= most // 2 else 1)
        return min(most, estimate.sm_count) // parts if parts > 1 else 0, parts
    if estimate.follows_link:
        # The last tiles then start late, and long ones end sooner in three parts.
        tiles = min(estimate.tiles, min(most, _wave(estimate) * (1 + _trails_link(estimate))) // 3)
        return (tiles, 3) if tiles and estimate.tile_us > _SHORT_TILE_US else (0, 1)
    # The copy may be a little faster or slower than the model has it.
    rejoin = bool(given.get("rejoin", True))
    cases = [estimate.starts_us(comm_ctas, helpers, chunk_kib, rejoin, lag) for lag in (0.9, 1.05, 1.2)]
    totals = (min(most, _wave(estimate)), min(most, 2 * _wave(estimate)))
    splits = [(min(estimate.tiles, total // parts), parts) for total in totals for parts in _SPLIT_PARTS]
    candidates = dict.fromkeys([(0, 1), *(split for split in splits if split[0])])
    ends_us = {split: sum(estimate.end_us(starts_us, *split) for starts_us in cases) for split in candidates}
    ends_us[0, 1] *= 1 - _LEAST_SPLIT_GAIN
    return min(ends_us, key=ends_us.__getitem__)


def _wave(estimate: Estimate) -> int:
    """The SMs that come free together; the rest rejoined at times of their own."""
    return estimate.sm_count * 10 // 11
