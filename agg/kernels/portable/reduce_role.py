"""The reduce role: add up every rank's partial sums of this rank's rows, in rank order."""

from typing import NamedTuple

import triton
import triton.language as tl

from agg.config.device import DeviceSpec
from agg.kernels.protocol.emulated_link import EmulatedLink, book_link, wait_for_latency, wait_for_link
from agg.kernels.protocol.instructions import cdiv, device_function, loop_bound, narrow, widen
from agg.kernels.protocol.signals import AbortFlag

# A tile is reduced in this many strips, which keeps the sums within the registers beside the loads in flight.
STRIPS = tl.constexpr(2)
_MOST_LOAD_STAGES = 5


class Sums(NamedTuple):
    sources: tl.tensor | None  # a baseline's: per rank, the address of its partial sums
    world: tl.tensor
    out: tl.tensor
    rows: tl.tensor
    n_vectors: tl.tensor  # a row's 16-byte vectors, which tells the compiler its alignment


def load_stages(strip_elements: int, spec: DeviceSpec) -> int:
    """All but one of the stages hold a strip in shared memory."""
    return min(_MOST_LOAD_STAGES, (spec.shared_bytes - 1024) // (2 * strip_elements) + 1)


@device_function
def minus_zero(like: tl.tensor) -> tl.tensor:
    """Unlike 0.0, it leaves every value that is added to it as it is. Triton drops the sign of the literal."""
    return tl.full(like.shape, -(2**31), tl.int32).to(tl.float32, bitcast=True)


@device_function
def reduce_strip(
    sums: Sums, landed: tl.tensor | None, link: EmulatedLink | None, abort_flag: AbortFlag, healthy: tl.tensor,
    row: tl.tensor, column: tl.tensor, CONST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The order never changes, so the result repeats bit for bit. Writes NaN unless `healthy`, which it returns.

    The partial sums have `landed` rank by rank, or else are read from their sources, over `link`.
    """
    HEIGHT: tl.constexpr = CONST.block_m // STRIPS
    WIDTH: tl.constexpr = CONST.block_n
    n, slot_bytes = sums.n_vectors * 8, sums.rows.to(tl.int64) * sums.n_vectors * 16
    rows, columns = (row + tl.arange(0, HEIGHT))[:, None], (column + tl.arange(0, WIDTH))[None, :]
    inside, places = (rows < sums.rows) & (columns < n), rows.to(tl.int64) * n + columns
    elements = tl.maximum(0, tl.minimum(HEIGHT, sums.rows - row)) * tl.minimum(WIDTH, n - column)
    size_bytes = tl.where(healthy, elements.to(tl.int64) * 2 * (sums.world - 1), 0)
    booking = book_link(link, size_bytes)
    accumulator = tl.full((HEIGHT, WIDTH), 0, tl.float32)
    for peer in tl.range(0, loop_bound(tl.where(healthy, sums.world, 0)), num_stages=CONST.load_stages):
        address = tl.load(sums.sources + peer) if landed is None else landed.to(tl.int64) + peer * slot_bytes
        partial = tl.multiple_of(address.to(sums.out.dtype), 16)
        accumulator += widen(tl.load(partial + places, mask=inside, cache_modifier=".cg"))
    healthy = healthy & wait_for_link(link, booking, size_bytes, abort_flag, sums.world - 1)
    tl.store(
        sums.out + places, narrow(tl.where(healthy, accumulator, float("nan")), sums.out.dtype.element_ty), inside
    )
    return healthy


@triton.jit
def reduce_kernel(sums: Sums, link: EmulatedLink | None, abort_flag: AbortFlag, CONST: tl.constexpr) -> None:
    """For the baselines, whose partial sums are all there. No CTA waits for another, so strips go by index."""
    HEIGHT: tl.constexpr = CONST.block_m // STRIPS
    across, strip = cdiv(sums.n_vectors * 8, CONST.block_n), tl.program_id(0)
    healthy = tl.full((), True, tl.int1)
    while strip < cdiv(sums.rows, HEIGHT) * across:
        row, column = strip // across * HEIGHT, strip % across * CONST.block_n
        healthy = reduce_strip(sums, None, link, abort_flag, healthy, row, column, CONST)
        strip += tl.num_programs(0)
    wait_for_latency(link, abort_flag, sums.world - 1)
