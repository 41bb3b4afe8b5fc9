"""The persistent kernel of dispatch + grouped GEMM. A tile gathers its rows from wherever their tokens lie."""

from typing import NamedTuple

import triton
import triton.language as tl

from agg.kernels.portable.moe.groups import Tile, load_groups, locate_tile
from agg.kernels.portable.moe.send_role import send_tokens
from agg.kernels.portable.moe.signals import (
    INDEXED,
    NEXT_POISON,
    NEXT_TILE,
    acquire_tokens,
    acquire_work,
    begin_claim,
    leave,
)
from agg.kernels.portable.moe.sort_role import join_lists, sort_choices, survey_tokens
from agg.kernels.portable.moe.tables import Mailbox, Tables, Tokens, load_codes, slot_address, slot_of
from agg.kernels.portable.tile_steps import subtiles
from agg.kernels.protocol.call import Call, CtaRoles, announce, enter
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import COMPUTE_ROLE, INTRA_ROLE, Exchange
from agg.kernels.protocol.instructions import LANES, accumulate, cdiv, device_function, loop_bound, narrow
from agg.kernels.protocol.signals import AbortFlag, finish_add
from agg.kernels.protocol.trace_events import COMPUTING, DONE, STAGING, WAITING, Trace, record_event

# Trace events: per CTA before the chunks', per CTA between those and the tiles', and per tile.
BEFORE_SENDS, BEFORE_TILES, PER_GATHERED_TILE = tl.constexpr(2), tl.constexpr(1), tl.constexpr(2)


class Dispatch(NamedTuple):
    out: tl.tensor
    out_rows: tl.tensor
    out_vectors: tl.tensor  # a row's 16-byte vectors, which tells the compiler its alignment
    group_m: tl.tensor
    chunk_rows: tl.tensor
    report: tl.tensor  # of a bad id
    send_slots: tl.tensor  # the most trace events that the chunks can leave


@device_function
def _multiply_tile(
    call: Call, tables: Tables, x: tl.tensor, weight: tl.tensor_descriptor, tile: Tile,
    trace_events: tl.tensor | None, slot: tl.tensor, CONST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """NaN if its tokens never arrive. A gated tile has columns of the gate, and then the same ones of up."""
    exchange, hidden = call.exchange, tables.hidden_vectors * 8
    rows, lanes, depths = tl.arange(0, CONST.block_m), tl.arange(0, LANES), tl.arange(0, CONST.block_k)[None, :]
    record_event(trace_events, slot, WAITING)
    slots = slot_of(load_codes(tables, tile.row + rows, rows < tile.rows))
    healthy = acquire_tokens(
        call, slot_of(load_codes(tables, tile.row + lanes, lanes < tile.rows)), lanes < tile.rows
    )
    record_event(trace_events, slot + 1, COMPUTING)
    starts = slot_address(exchange, tables, x, slots)
    places = tl.multiple_of(starts.to(x.dtype), 16)[:, None] + depths
    matrix, column = tile.expert * CONST.matrices, tile.column_block * (CONST.block_n // CONST.matrices)
    accumulator = tl.full((CONST.block_m, CONST.block_n), 0, tl.float32)
    for step in range(0, loop_bound(hidden), CONST.block_k):
        inside = (rows < tile.rows)[:, None] & (depths < hidden - step)
        a = tl.load(places + step, mask=inside, other=0.0, cache_modifier=".cg")
        b = tl.reshape(weight.load([matrix, column, step]), (CONST.block_n, CONST.block_k))
        accumulator = accumulate(a, tl.trans(b), accumulator, False)
    return tl.where(healthy, accumulator, float("nan"))


@device_function
def _store_columns(dispatch: Dispatch, tile: Tile, column: tl.tensor, values: tl.tensor) -> None:
    """Not by a descriptor, since the rows after the tile's last are the next expert's."""
    rows, columns = (
        tile.row + tl.arange(0, values.shape[0])[:, None],
        column + tl.arange(0, values.shape[1])[None, :],
    )
    width = dispatch.out_vectors * 8
    inside = (rows < tl.minimum(tile.row + tile.rows, dispatch.out_rows)) & (columns < width)
    tl.store(
        dispatch.out + rows.to(tl.int64) * width + columns, narrow(values, dispatch.out.dtype.element_ty), inside
    )


@device_function
def _store_tile(dispatch: Dispatch, tile: Tile, accumulator: tl.tensor, CONST: tl.constexpr) -> None:
    left, right = subtiles(accumulator)
    column = tile.column_block * (CONST.block_n // CONST.matrices)
    if CONST.matrices == 2:
        _store_columns(dispatch, tile, column, left / (1 + tl.exp(-left)) * right)
    else:
        _store_columns(dispatch, tile, column, left)
        _store_columns(dispatch, tile, column + CONST.block_n // 2, right)


@device_function
def _poison(tables: Tables, dispatch: Dispatch) -> None:
    """Without the routing there are no tiles, so every row of `out` gets NaN. Any one CTA would finish this."""
    lanes, width = tl.arange(0, LANES), dispatch.out_vectors * 8
    nans = narrow(tl.full((LANES,), float("nan"), tl.float32), dispatch.out.dtype.element_ty)
    row = finish_add(begin_claim(tables, NEXT_POISON))
    while row < dispatch.out_rows:
        for first in range(0, loop_bound(width), LANES):
            tl.store(dispatch.out + row.to(tl.int64) * width + first + lanes, nans, mask=first + lanes < width)
        row = finish_add(begin_claim(tables, NEXT_POISON))


@device_function
def _compute_tiles(
    call: Call, tables: Tables, dispatch: Dispatch, x: tl.tensor, weight: tl.tensor_descriptor, healthy: tl.tensor,
    trace_events: tl.tensor | None, first_slot: tl.tensor, CONST: tl.constexpr,
) -> None:  # fmt: skip
    first_claim = begin_claim(tables, NEXT_TILE)
    if healthy:
        healthy = acquire_work(call, tables, INDEXED, call.exchange.world * tables.experts)
    if healthy == 0:
        _poison(tables, dispatch)
    groups = load_groups(tables, healthy, CONST)
    columns, item = cdiv(dispatch.out_vectors * 8, CONST.block_n // CONST.matrices), finish_add(first_claim)
    while item < groups.blocks * columns:
        tile, slot = (
            locate_tile(groups, item, columns, dispatch.group_m, call.exchange.world, CONST),
            first_slot + item * PER_GATHERED_TILE,
        )
        accumulator = _multiply_tile(call, tables, x, weight, tile, trace_events, slot, CONST)
        next_claim = begin_claim(tables, NEXT_TILE)
        _store_tile(dispatch, tile, accumulator, CONST)
        item = finish_add(next_claim)


@triton.jit
def dispatch_gemm_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, roles: CtaRoles, tables: Tables,
    mailbox: Mailbox, own: Tokens, emulated: Tokens | None, dispatch: Dispatch, trace: Trace,
    weight_tiles: tl.tensor_descriptor, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """All CTAs sort. The first tickets then send, while the others join the lists that have come, and multiply."""
    cta, ctas = tl.program_id(0), tl.num_programs(0)
    record_event(trace.events, cta, STAGING)
    ticket, epoch = enter(exchange)
    call, sends = Call(exchange, abort_flag, None, None, ticket, epoch), ticket < roles.comm_ctas
    announce(call, tl.where(sends, INTRA_ROLE, COMPUTE_ROLE))
    healthy = sort_choices(call, tables, mailbox, own, emulated, link, CONST)
    survey_tokens(call, tables, own, dispatch.report, CONST)
    record_event(trace.events, ctas + cta, WAITING)
    slot = ctas * BEFORE_SENDS
    if sends & healthy:
        send_tokens(call, tables, own, emulated, link, dispatch.chunk_rows, trace.events, slot, CONST)
    if (sends == 0) | (roles.rejoin != 0):
        slot += dispatch.send_slots
        record_event(trace.events, slot + cta, WAITING)
        if healthy:
            healthy = join_lists(call, tables, mailbox, CONST)
        slot += ctas * BEFORE_TILES
        _compute_tiles(call, tables, dispatch, own.x, weight_tiles, healthy, trace.events, slot, CONST)
    leave(tables)
    record_event(trace.events, trace.end_slot + cta, DONE)


@triton.jit
def route_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, tables: Tables, mailbox: Mailbox,
    own: Tokens, emulated: Tokens | None, dispatch: Dispatch, trace: Trace, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """Only sorts and joins. The Hopper back end then sends and multiplies, in the same epoch."""
    record_event(trace.events, tl.program_id(0), STAGING)
    ticket, epoch = enter(exchange)
    call = Call(exchange, abort_flag, None, None, ticket, epoch)
    announce(call, COMPUTE_ROLE)
    healthy = sort_choices(call, tables, mailbox, own, emulated, link, CONST)
    survey_tokens(call, tables, own, dispatch.report, CONST)
    if healthy:
        healthy = join_lists(call, tables, mailbox, CONST)
    if healthy == 0:
        _poison(tables, dispatch)
    leave(tables)
    record_event(trace.events, trace.end_slot + tl.program_id(0), DONE)
