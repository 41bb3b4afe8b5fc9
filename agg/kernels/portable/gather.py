"""The gather alone: of all of A, or of chosen rows and columns into a buffer of their own."""

from typing import NamedTuple

import triton
import triton.language as tl

from agg.kernels.portable.block_copy import STEP_BYTES, STEP_ROWS, copy_elements
from agg.kernels.portable.gather_role import Route, pull_chunks, stage_shard
from agg.kernels.portable.put_role import exchange_shards
from agg.kernels.protocol.call import (
    INTRA_ROLE,
    NEXT_CHUNK,
    Call,
    CtaRoles,
    Setup,
    claim,
    count,
    leave,
    next_epoch,
    release_peers,
    take_ticket,
    wait_for_shards,
)
from agg.kernels.protocol.emulated_link import EmulatedLink, book_link, wait_for_link
from agg.kernels.protocol.instructions import cdiv, device_function, sum_of


class Selection(NamedTuple):
    """Columns are counted in grains of `CONST.grain` elements."""

    index: tl.tensor
    out: tl.tensor
    rows: tl.tensor
    first_grain: tl.tensor
    grains: tl.tensor


@triton.jit
def all_gather_kernel(
    setup: Setup, roles: CtaRoles, route: Route, link: EmulatedLink | None, CONST: tl.constexpr
) -> None:
    call = Call(*setup, next_epoch(setup))
    ticket = take_ticket(call, roles)
    healthy = stage_shard(call, route, tl.full((), False, tl.int1), None, CONST)
    if call.network is not None:
        if ticket < roles.inter_ctas:
            healthy = exchange_shards(call, route, healthy, None, CONST)
    pull_chunks(call, route, link, healthy, roles.comm_ctas, None, CONST)
    leave(call, 0)


@device_function
def _pull_rows(
    call: Call, route: Route, link: EmulatedLink | None, chosen: Selection, CONST: tl.constexpr
) -> tl.tensor:
    """Tiles of STEP_ROWS rows. Each rank starts at its own share of them, so that they begin at different peers."""
    tiles = cdiv(chosen.rows, STEP_ROWS)
    columns = chosen.grains * CONST.grain
    healthy = wait_for_shards(call)
    ticket = claim(call, NEXT_CHUNK)
    while healthy & (ticket < tiles):
        first_row = (ticket + tiles // call.world * call.rank) % tiles * STEP_ROWS
        rows = first_row + tl.arange(0, STEP_ROWS)
        wanted = tl.load(chosen.index + rows, mask=rows < chosen.rows, other=call.rank * call.rows_per_rank)
        owners = wanted // call.rows_per_rank
        size_bytes = sum_of((owners != call.rank).to(tl.int64)) * columns * 2
        booking = book_link(link, size_bytes)
        starts = tl.load(route.sources + owners) + wanted.to(tl.int64) * route.row_vectors * 16
        reads = tl.multiple_of(starts.to(tl.pointer_type(tl.int16)), 16) + chosen.first_grain * CONST.grain
        height = tl.minimum(STEP_ROWS, chosen.rows - first_row)
        writes = chosen.out + rows.to(tl.int64) * columns
        copy_elements(reads, writes, 0, height, columns, STEP_BYTES // 2, CONST.copy_stages)
        healthy = wait_for_link(link, booking, size_bytes, call.abort_flag, tl.max(owners))
        ticket = claim(call, NEXT_CHUNK)
    return healthy


@triton.jit
def gather_rows_kernel(
    setup: Setup, route: Route, link: EmulatedLink | None, chosen: Selection, CONST: tl.constexpr
) -> None:
    call = Call(*setup, next_epoch(setup))
    count(call, INTRA_ROLE, 1)
    if stage_shard(call, route, tl.full((), False, tl.int1), None, CONST):
        if _pull_rows(call, route, link, chosen, CONST):
            release_peers(call, tl.num_programs(0))
    leave(call, 0)
