"""A combine's communication role, panel by panel: add up and push each token that has several rows here, and
then add up what the ranks have pushed for this rank's own tokens.

Terms are added in fp32 and in a fixed order, by expert and then by rank, so a result repeats bit for bit.
"""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.portable.moe.signals import (
    NEXT_SUM,
    PANELS,
    acquire_panel,
    acquire_work,
    begin_claim,
    ends_work,
    release_panel,
)
from agg.kernels.portable.moe.tables import (
    PANEL_COLUMNS,
    SPOILED,
    Tables,
    place_of,
    rows_of,
    slot_of,
    token_address,
)
from agg.kernels.protocol.call import Call
from agg.kernels.protocol.emulated_link import EmulatedLink, book_link, wait_for_latency, wait_for_link
from agg.kernels.protocol.exchange import PEER_DATA, Exchange, peer_word, sender
from agg.kernels.protocol.instructions import (
    LANES,
    cdiv,
    device_function,
    loop_bound,
    lowest,
    narrow,
    sum_of,
    widen,
)
from agg.kernels.protocol.signals import finish_add
from agg.kernels.protocol.trace_events import WAITING, record_event

# What one step of a sum loads: these rows, by so many columns for each warp.
SUM_ROWS, WARP_COLUMNS = tl.constexpr(32), tl.constexpr(64)
PER_SUM = tl.constexpr(2)  # trace events


class Combine(NamedTuple):
    out: tl.tensor
    tokens: tl.tensor  # of this rank
    width: tl.tensor
    group_m: tl.tensor
    terms: tl.tensor  # top_k rows per slot, for the tokens that have several rows here
    returned: tl.tensor | None  # what emulated peers push: for each rank, a row per token


class _Terms(NamedTuple):
    """Each of some tokens has up to `depth` terms, a bit of `present` for each. Offsets are in bytes."""

    offsets: tl.tensor
    present: tl.tensor
    depth: tl.tensor
    first: tl.tensor  # the address of the first term's matrix
    stride: tl.tensor  # in rows, to the next term's
    apart: tl.tensor  # a term that lies elsewhere, or -1
    apart_address: tl.tensor


@device_function
def panel_columns(tables: Tables, panel: tl.tensor) -> tl.tensor:
    return tl.minimum(PANEL_COLUMNS // 8, tables.hidden_vectors - panel * (PANEL_COLUMNS // 8)) * 8


@device_function
def at_owners(exchange: Exchange, tables: Tables, slots: tl.tensor) -> tl.tuple:
    """The addresses at which this rank's sums for these tokens land, and which of them are over the link."""
    owners = slots // exchange.rows_per_rank
    landed = slots + (sender(exchange, owners) - owners) * exchange.rows_per_rank
    return token_address(tables, tl.load(peer_word(exchange, owners, PEER_DATA)), landed), owners != exchange.rank


@device_function
def row_targets(
    exchange: Exchange, tables: Tables, combine: Combine, codes: tl.tensor, top_k: tl.tensor
) -> tl.tuple:
    """As `at_owners`, for rows of the GEMM. Only a token's one row goes there, and several stay to be added."""
    homes, crosses = at_owners(exchange, tables, slot_of(codes))
    alone, terms = rows_of(codes) == 1, slot_of(codes) * top_k + place_of(codes)
    return tl.where(alone, homes, token_address(tables, combine.terms, terms)), alone & crosses


@device_function
def _add_terms(
    tables: Tables, combine: Combine, terms: _Terms, starts: tl.tensor, targets: tl.tensor, stored: tl.tensor,
    column: tl.tensor, columns: tl.tensor, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """Each token's sum begins at its value in `starts`. One loop, so that loads stay in flight between sums."""
    POINTER: tl.constexpr = combine.out.dtype
    STEP: tl.constexpr = CONST.warps * WARP_COLUMNS
    writes, hidden = tl.multiple_of(targets.to(POINTER), 16)[:, None], tables.hidden_vectors * 8
    empty = tl.broadcast_to(starts[:, None], (SUM_ROWS, STEP))
    accumulator = empty
    for step in tl.range(0, loop_bound(cdiv(columns, STEP) * terms.depth), num_stages=CONST.load_stages):
        term, across = step % terms.depth, column + step // terms.depth * STEP + tl.arange(0, STEP)
        matrix = tl.where(
            term == terms.apart, terms.apart_address, token_address(tables, terms.first, term * terms.stride)
        )
        reads = tl.multiple_of((matrix + terms.offsets).to(POINTER), 16)[:, None] + across[None, :]
        inside, has = (across < hidden)[None, :], (terms.present >> term.to(tl.int64) & 1 != 0)[:, None]
        accumulator += widen(tl.load(reads, mask=has & inside, other=0.0, cache_modifier=".cg"))
        if term == terms.depth - 1:
            tl.store(writes + across[None, :], narrow(accumulator, POINTER.element_ty), stored[:, None] & inside)
            accumulator = empty


@device_function
def _push_sums(
    call: Call, tables: Tables, combine: Combine, link: EmulatedLink | None, panel: tl.tensor, first: tl.tensor,
    repeated: tl.tensor, CONST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Of the tokens with several rows, from the `first`. Returns the link's booking and its size."""
    places, columns = first + tl.arange(0, SUM_ROWS), panel_columns(tables, panel)
    listed = places < repeated
    codes = tl.load(tables.repeated + 1 + places, mask=listed, other=0)
    rows, zero = tl.where(listed, rows_of(codes), 0), tl.full((), 0, tl.int64)
    targets, crosses = at_owners(call.exchange, tables, slot_of(codes))
    size_bytes = sum_of((listed & crosses).to(tl.int32)) * columns * 2
    booking = book_link(link, size_bytes)
    offsets, present = (
        token_address(tables, zero, slot_of(codes) * CONST.top_k),
        ((zero + 1) << rows.to(tl.int64)) - 1,
    )
    # Not 0 even without tokens: the loop's pipeline divides by it before it looks at its bound.
    terms = _Terms(offsets, present, tl.maximum(1, -lowest(-rows)), combine.terms, 1, -1, zero)
    starts = tl.full((SUM_ROWS,), 0, tl.float32)
    _add_terms(tables, combine, terms, starts, targets, listed, panel * PANEL_COLUMNS, columns, CONST)
    return booking, size_bytes


@device_function
def _finish_tokens(
    call: Call, tables: Tables, combine: Combine, healthy: tl.tensor, first: tl.tensor, column: tl.tensor,
    CONST: tl.constexpr,
) -> None:  # fmt: skip
    """One step's columns of this rank's tokens, from the `first`. NaN after an abort, and for a bad id."""
    exchange, indices = call.exchange, first + tl.arange(0, SUM_ROWS)
    reached = tl.load(tables.reached + indices, mask=indices < combine.tokens, other=0)
    sound = tl.where(healthy, reached, SPOILED) != SPOILED
    offsets, present = token_address(tables, tl.full((), 0, tl.int64), indices), tl.where(sound, reached, 0)
    own = token_address(tables, exchange.data, exchange.rank * exchange.rows_per_rank)
    if combine.returned is None:
        terms = _Terms(offsets, present, exchange.world, exchange.data, exchange.rows_per_rank, -1, own)
    else:
        terms = _Terms(offsets, present, exchange.world, combine.returned, combine.tokens, exchange.rank, own)
    starts, targets = tl.where(sound, 0.0, float("nan")), combine.out.to(tl.int64) + offsets
    columns = tl.minimum(CONST.warps * WARP_COLUMNS, tables.hidden_vectors * 8 - column)
    _add_terms(tables, combine, terms, starts, targets, indices < combine.tokens, column, columns, CONST)


@device_function
def add_panels(
    call: Call, tables: Tables, combine: Combine, link: EmulatedLink | None, blocks: tl.tensor, healthy: tl.tensor,
    activity: tl.tensor, trace_events: tl.tensor | None, first_slot: tl.tensor, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """Each panel has a claim of either kind even without tokens, so every rank signals and hears every other.

    A CTA counts its pushes of a panel together, with one fence. After an abort it goes on, to poison the rest.
    """
    STEP: tl.constexpr = CONST.warps * WARP_COLUMNS
    ACROSS: tl.constexpr = PANEL_COLUMNS // STEP
    repeated, panels = tl.load(tables.repeated), cdiv(tables.hidden_vectors * 8, PANEL_COLUMNS)
    pushes = tl.maximum(1, cdiv(repeated, SUM_ROWS))
    per_panel = pushes + tl.maximum(1, cdiv(combine.tokens, SUM_ROWS)) * ACROSS
    item = finish_add(begin_claim(tables, NEXT_SUM))
    while item < panels * per_panel:
        panel = item // per_panel
        start, done = panel * per_panel, item * 0
        booking, size_bytes = tl.full((LANES,), 0, tl.int64), item * 0
        record_event(trace_events, first_slot + item * PER_SUM, WAITING)
        if healthy & (item < start + pushes):
            tiles = blocks * cdiv(panel_columns(tables, panel), CONST.block_n)
            healthy = acquire_work(call, tables, PANELS + 2 * panel, tiles)
        while item < start + pushes:
            next_claim = begin_claim(tables, NEXT_SUM)
            if healthy:
                record_event(trace_events, first_slot + item * PER_SUM + 1, activity)
                latest, its_bytes = _push_sums(
                    call, tables, combine, link, panel, (item - start) * SUM_ROWS, repeated, CONST
                )
                if its_bytes > 0:
                    booking, size_bytes = latest, its_bytes
            item, done = finish_add(next_claim), done + 1
        if healthy & (done > 0):
            healthy = _count_pushes(call, tables, link, panel, done, pushes, booking, size_bytes)
        if item < start + per_panel:
            record_event(trace_events, first_slot + item * PER_SUM, WAITING)
            if healthy:
                healthy = acquire_panel(call, panel, (item - start - pushes) // ACROSS * SUM_ROWS)
        while item < start + per_panel:
            record_event(trace_events, first_slot + item * PER_SUM + 1, activity)
            next_claim, strip = begin_claim(tables, NEXT_SUM), item - start - pushes
            column = panel * PANEL_COLUMNS + strip % ACROSS * STEP
            if column < tables.hidden_vectors * 8:
                _finish_tokens(call, tables, combine, healthy, strip // ACROSS * SUM_ROWS, column, CONST)
            item = finish_add(next_claim)


@device_function
def _count_pushes(
    call: Call, tables: Tables, link: EmulatedLink | None, panel: tl.tensor, done: tl.tensor, pushes: tl.tensor,
    booking: tl.tensor, size_bytes: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Once the link has carried them. Whoever ends a panel tells the ranks. False if the abort came first."""
    healthy = wait_for_link(link, booking, size_bytes, call.abort_flag, call.exchange.rank)
    if healthy:
        if ends_work(tables, PANELS + 2 * panel + 1, done, pushes):
            healthy = wait_for_latency(link, call.abort_flag, call.exchange.rank)
            if healthy:
                release_panel(call, panel)
    return healthy
