"""Sorting by expert, which every CTA of a dispatch begins with.

The sender sorts its own tokens' choices, an expert per claim. Each claim counts for itself what comes before its
expert, so none waits for another, and the order never depends on timing. The receiver then only joins the lists.
"""

import triton.language as tl

from agg.config import experts
from agg.kernels.portable.moe.signals import (
    INDEXED,
    NEXT_INDEX,
    NEXT_SORT,
    REPORTED,
    SORTED,
    acquire_routing,
    begin_claim,
    ends_work,
    release_routing,
    release_work,
)
from agg.kernels.portable.moe.tables import (
    SPOILED,
    Mailbox,
    Tables,
    Tokens,
    first_entry_word,
    first_to_send,
    header_word,
    make_entry,
    place_of,
    rows_of,
)
from agg.kernels.protocol.call import Call, wait_for_buffer
from agg.kernels.protocol.emulated_link import EmulatedLink, book_link, signal_time, wait_for_signal_time
from agg.kernels.protocol.exchange import sender
from agg.kernels.protocol.instructions import (
    LANES,
    device_function,
    loop_bound,
    lowest,
    row_sums,
    row_unions,
    running_sums,
    store_release_sys,
    sum_of,
    widen,
)
from agg.kernels.protocol.signals import finish_add

_NO_EXPERT, _ENTRY_BYTES = tl.constexpr(experts.NO_EXPERT), tl.constexpr(experts.ENTRY_BYTES)
# What a warp takes in one step of a pass over the choices, and the CTA in one over the entries.
_WARP_CHOICES, _STEP_ENTRIES = tl.constexpr(512), tl.constexpr(1024)


@device_function
def _load_choices(tokens: Tokens, rank: tl.tensor, first: tl.tensor, CONST: tl.constexpr) -> tl.tuple:
    """From token `first` of the `rank`th in `tokens`: a step's indices, its choices' places, and their ids."""
    indices, choices = (
        first + tl.arange(0, CONST.warps * _WARP_CHOICES // CONST.choice_lanes),
        tl.arange(0, CONST.choice_lanes),
    )
    places = (rank * tokens.per_rank + indices)[:, None] * CONST.top_k + choices[None, :]
    inside = (indices < tokens.per_rank)[:, None] & (choices < CONST.top_k)[None, :]
    return indices, places, tl.load(tokens.expert_ids + places, mask=inside, other=_NO_EXPERT)


@device_function
def _count_earlier(
    tokens: Tokens, rank: tl.tensor, first_id: tl.tensor, expert_id: tl.tensor, CONST: tl.constexpr
) -> tl.tuple:
    """The choices of the receiver's experts before this one, and the tokens that made any."""
    STEP: tl.constexpr = CONST.warps * _WARP_CHOICES // CONST.choice_lanes
    counts = tl.full((STEP,), 0, tl.int64)
    for first in range(0, loop_bound(tokens.per_rank), STEP):
        _, _, ids = _load_choices(tokens, rank, first, CONST)
        earlier = row_sums(((ids >= first_id) & (ids < expert_id)).to(tl.int32))
        counts += earlier.to(tl.int64) << 32 | (earlier > 0).to(tl.int64)
    total = sum_of(counts)
    return (total >> 32).to(tl.int32), total.to(tl.int32)


@device_function
def _sort_expert(
    call: Call, tables: Tables, mailbox: Mailbox, tokens: Tokens, rank: tl.tensor, peer: tl.tensor,
    expert: tl.tensor, CONST: tl.constexpr,
) -> None:  # fmt: skip
    """Gives `peer` the entries of one of its experts, and lists the tokens for which that is the first there."""
    exchange, source = call.exchange, sender(call.exchange, peer)
    # An emulated peer's push is the mirror of this rank's: its tokens, for the experts here.
    first_id = (peer + exchange.rank - source) * tables.experts
    expert_id, words = first_id + expert, tl.load(mailbox.peers + peer).to(tl.pointer_type(tl.int64))
    entries, to_send = (
        words + first_entry_word(exchange, tables, source, CONST.top_k),
        first_to_send(exchange, tables, peer),
    )
    start, sent = _count_earlier(tokens, rank, first_id, expert_id, CONST)
    end = start
    for first in range(0, loop_bound(tokens.per_rank), CONST.warps * _WARP_CHOICES // CONST.choice_lanes):
        indices, places, ids = _load_choices(tokens, rank, first, CONST)
        there, chosen = (ids >= first_id) & (ids < first_id + tables.experts), (ids == expert_id).to(tl.int32)
        weights = widen(tl.load(tokens.expert_weights + places, mask=chosen != 0, other=0))
        # Three counts per token in one sum, and then two over the tokens in another.
        counts = row_sums(there.to(tl.int32) << 16 | (there & (ids < expert_id)).to(tl.int32) << 8 | chosen)
        rows, earlier, times = counts >> 16, counts >> 8 & 255, counts & 255
        is_first = (times > 0) & (earlier == 0)
        added = is_first.to(tl.int32) << 16 | times
        before, repeat = running_sums(added, 0) - added, running_sums(chosen, 1) - chosen
        slots = source * exchange.rows_per_rank + indices
        entry = make_entry(slots[:, None], rows[:, None], earlier[:, None] + repeat, weights)
        tl.store(entries + (end + (before & 0xFFFF))[:, None] + repeat, entry, mask=chosen != 0)
        tl.store(to_send + sent + (before >> 16), indices, mask=is_first)
        total = sum_of(added)
        end, sent = end + (total & 0xFFFF), sent + (total >> 16)
    tl.store(words + header_word(exchange, tables, source, expert), start.to(tl.int64) << 32 | (end - start))
    if expert == tables.experts - 1:
        tl.store(tables.to_send + peer, sent)


@device_function
def _load_headers(call: Call, tables: Tables, mailbox: Mailbox, lists: tl.tensor) -> tl.tuple:
    """And their sources. Rows go by expert, and then by source from this rank on, whose tokens need no wait."""
    exchange = call.exchange
    sources = (exchange.rank + lists) % exchange.world
    words = mailbox.own + header_word(exchange, tables, sources, lists // exchange.world)
    return tl.load(words, mask=lists < exchange.world * tables.experts, other=0, cache_modifier=".cg"), sources


@device_function
def _routing_bytes(call: Call, tables: Tables, mailbox: Mailbox, CONST: tl.constexpr) -> tl.tensor:
    """That an emulated link carries: what the peers' sorts have left here, or else what this rank's has there."""
    exchange, peers = call.exchange, tl.arange(0, LANES)
    others = (peers < exchange.world) & (peers != exchange.rank)
    words = tl.load(mailbox.peers + peers, mask=others, other=0).to(tl.pointer_type(tl.int64))
    last = words + header_word(exchange, tables, sender(exchange, peers), tables.experts - 1)
    headers = tl.load(last, mask=others, other=0, cache_modifier=".cg")
    return sum_of(tl.where(others, (headers >> 32) + headers.to(tl.int32) + tables.experts, 0)) * _ENTRY_BYTES


@device_function
def sort_choices(
    call: Call, tables: Tables, mailbox: Mailbox, own: Tokens, emulated: Tokens | None, link: EmulatedLink | None,
    CONST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """False after an abort. Whoever ends the last expert tells the peers."""
    exchange, lists = call.exchange, call.exchange.world * tables.experts
    first_claim = begin_claim(tables, NEXT_SORT)
    healthy = wait_for_buffer(call)
    item, done = finish_add(first_claim), tl.full((), 0, tl.int32)
    if item == 0:
        tl.store(tables.repeated, 0)
    while healthy & (item < lists):
        next_claim = begin_claim(tables, NEXT_SORT)
        peer, tokens, rank = item % exchange.world, own, item * 0
        if emulated is not None:
            if peer != exchange.rank:
                tokens, rank = emulated, peer
        _sort_expert(call, tables, mailbox, tokens, rank, peer, item // exchange.world, CONST)
        item, done = finish_add(next_claim), done + 1
    if done > 0:
        if ends_work(tables, SORTED, done, lists):
            if link is not None:
                size_bytes = _routing_bytes(call, tables, mailbox, CONST)
                due_ns = signal_time(link, book_link(link, size_bytes), size_bytes)
                healthy = wait_for_signal_time(link, due_ns, call.abort_flag, exchange.rank)
            if healthy:
                release_routing(call, mailbox)
    return healthy


@device_function
def survey_tokens(call: Call, tables: Tables, own: Tokens, report: tl.tensor, CONST: tl.constexpr) -> None:
    """For the combine, the ranks that each token reaches. Nothing here waits for that, so it goes by CTA.

    `report` is for a bad id, in the host's memory: a flag, the token and the id.
    """
    STEP: tl.constexpr = CONST.warps * _WARP_CHOICES // CONST.choice_lanes
    total, none = call.exchange.world * tables.experts, own.per_rank * CONST.top_k
    first = (tl.num_programs(0) - 1 - call.ticket) * STEP
    while first < own.per_rank:
        indices, places, ids = _load_choices(own, 0, first, CONST)
        valid = (ids >= 0) & (ids < total)
        ranks = tl.where(valid, ids, 0).to(tl.int32) // tables.experts
        bad = (ids != _NO_EXPERT) & (valid == 0)
        bits = tl.where(bad, SPOILED, valid.to(tl.int64) << ranks.to(tl.int64))
        tl.store(tables.reached + indices, row_unions(bits), mask=indices < own.per_rank)
        place = lowest(tl.where(bad, places, none))
        if place < none:
            _report(tables, report, place // CONST.top_k, tl.load(own.expert_ids + place))
        first += tl.num_programs(0) * STEP


@device_function
def _report(tables: Tables, report: tl.tensor, token: tl.tensor, expert_id: tl.tensor) -> None:
    """One CTA writes, and only if the host has taken the last report."""
    if tl.atomic_xchg(tables.counters + REPORTED, 1, sem="relaxed") == 0:
        lanes = tl.arange(0, LANES)
        if sum_of(tl.load(report + lanes, mask=lanes == 0, other=0, volatile=True)) == 0:
            tl.store(report + 1, token)
            tl.store(report + 2, expert_id)
            tl.debug_barrier()
            store_release_sys(report.to(tl.int64) + lanes, 1, lanes == 0)


@device_function
def _copy_entries(tables: Tables, entries: tl.tensor, count: tl.tensor, first_row: tl.tensor) -> None:
    """The tokens with several rows are listed in any order, on which no sum depends."""
    for first in range(0, loop_bound(count), _STEP_ENTRIES):
        places = first + tl.arange(0, _STEP_ENTRIES)
        entry = tl.load(entries + places, mask=places < count, other=0, cache_modifier=".cg")
        tl.store(tables.entries + first_row + places, entry, mask=places < count)
        codes = entry.to(tl.int32)
        listed = ((rows_of(codes) > 1) & (place_of(codes) == 0)).to(tl.int32)
        found = sum_of(listed)
        if found > 0:
            known = tl.atomic_add(tables.repeated, found, sem="relaxed")
            tl.store(tables.repeated + known + running_sums(listed, 0), codes, mask=listed != 0)


@device_function
def join_lists(call: Call, tables: Tables, mailbox: Mailbox, CONST: tl.constexpr) -> tl.tensor:
    """Makes the rows' entries of the sources' lists, a list per claim. False if the abort came first."""
    exchange, lists = call.exchange, call.exchange.world * tables.experts
    first_claim = begin_claim(tables, NEXT_INDEX)
    healthy = acquire_routing(call, mailbox)
    item, done = finish_add(first_claim), tl.full((), 0, tl.int32)
    lanes = tl.arange(0, CONST.list_lanes)
    headers, _ = _load_headers(call, tables, mailbox, lanes)
    while healthy & (item < lists):
        next_claim = begin_claim(tables, NEXT_INDEX)
        header, source = _load_headers(call, tables, mailbox, item)
        first_row, count = sum_of(tl.where(lanes < item, headers.to(tl.int32), 0)), header.to(tl.int32)
        entries = mailbox.own + first_entry_word(exchange, tables, source, CONST.top_k) + (header >> 32)
        _copy_entries(tables, entries, count, first_row)
        if item == 0:
            tl.store(tables.offsets, 0)
        if (item + 1) % exchange.world == 0:
            tl.store(tables.offsets + (item + 1) // exchange.world, first_row + count)
        item, done = finish_add(next_claim), done + 1
    if done > 0:
        release_work(tables, INDEXED, done)
    return healthy
