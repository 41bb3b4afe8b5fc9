"""A combine's communication role, for any warp, panel by panel: add up and push each token that has several rows
here, and then add up what the ranks have pushed for this rank's own tokens.

The order of the terms is that of the portable kernel. Each lane looks up one token, and the warp then adds each.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from agg.kernels.portable.moe.signals import NEXT_SUM, PANELS
from agg.kernels.portable.moe.sum_role import Combine, at_owners, panel_columns
from agg.kernels.portable.moe.tables import PANEL_COLUMNS, SPOILED, Tables, rows_of, slot_of, token_address
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import Exchange
from agg.kernels.protocol.signals import AbortFlag
from agg.kernels.sm90.entry import Entry
from agg.kernels.sm90.instructions import fence_release, from_first_lane, from_lane_wide, lane
from agg.kernels.sm90.moe.signals import acquire_panel, acquire_rows, begin_add, release_panel
from agg.kernels.sm90.signals import book_link, wait_for_link
from agg.kernels.sm90.vectors import STRIP_COLUMNS, add_vectors, lane_column, load_vectors, narrow, store_vector

_STRIPS = gl.constexpr(PANEL_COLUMNS.value // STRIP_COLUMNS.value)
# Of a token, whose loads are in flight together.
_TERMS = gl.constexpr(3)
# Of either kind in a panel, if there are tokens enough. The last panel is thus spread over every warp.
_CLAIMS_PER_CTA = gl.constexpr(8)


class Sums(NamedTuple):
    exchange: Exchange
    abort_flag: AbortFlag
    tables: Tables
    top_k: gl.tensor


class _Matrices(NamedTuple):
    """In which the terms lie."""

    first: gl.tensor
    stride: gl.tensor  # in rows, to the next term's
    apart: gl.tensor  # a term that lies elsewhere, or -1
    apart_address: gl.tensor


@gluon.jit
def _count_bits(bits: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("popc.b64 $0, $1;", "=r,l", [bits], gl.int32, True, 1)


@gluon.jit
def count_lanes(condition: gl.tensor) -> gl.tensor:
    code: gl.constexpr = "redux.sync.add.s32 $0, $1, -1;"
    return gl.inline_asm_elementwise(code, "=r,r", [condition.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def _add_token(
    tables: Tables, matrices: _Matrices, offset: gl.tensor, present: gl.tensor, target: gl.tensor, panel: gl.tensor,
    DTYPE: gl.constexpr,
) -> None:  # fmt: skip
    """`present` has a bit for each of its terms, or is SPOILED."""
    column, sound = lane_column(panel * PANEL_COLUMNS), present != SPOILED
    room = tables.hidden_vectors * 8 - column
    sums = ((gl.where(sound, 0.0, float("nan")),) * 8,) * _STRIPS
    present = gl.where(sound, present, 0)
    while present != 0:
        terms: gl.tuple = ()
        for _ in gl.static_range(_TERMS):
            term = _count_bits(~present & (present - 1))
            matrix = token_address(tables, matrices.first, term * matrices.stride)
            start = gl.where(term == matrices.apart, matrices.apart_address, matrix) + offset + column * 2
            terms += ((start, gl.where(present != 0, room, 0)),)
            present &= present - 1
        places: gl.tuple = ()
        for across in gl.static_range(0, PANEL_COLUMNS, STRIP_COLUMNS):
            for index in gl.static_range(_TERMS):
                places += ((terms[index][0] + across * 2, terms[index][1] > across),)
        sums = add_vectors(sums, load_vectors(places), DTYPE)
    for strip in gl.static_range(_STRIPS):
        place = target + column * 2 + strip * STRIP_COLUMNS * 2
        store_vector(place, narrow(sums[strip], DTYPE), room > strip * STRIP_COLUMNS)


@gluon.jit
def _add_tokens(
    tables: Tables, matrices: _Matrices, rows: gl.tensor, present: gl.tensor, targets: gl.tensor, count: gl.tensor,
    panel: gl.tensor, DTYPE: gl.constexpr,
) -> None:  # fmt: skip
    """Those of the first `count` lanes, each from its row of the matrices."""
    offsets = token_address(tables, gl.to_tensor(0), rows)
    for token in range(count):
        offset, target = from_lane_wide(offsets, token), from_lane_wide(targets, token)
        _add_token(tables, matrices, offset, from_lane_wide(present, token), target, panel, DTYPE)


@gluon.jit
def _push_sums(sums: Sums, combine: Combine, panel: gl.tensor, first: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Of the tokens with several rows, from the `first`. Returns the bytes that went to other ranks."""
    tables, listed, one = sums.tables, lane() < count, gl.to_tensor(1).to(gl.int64)
    codes = gl.load(tables.repeated + 1 + first + lane(), listed, 0)
    targets, crosses = at_owners(sums.exchange, tables, slot_of(codes))
    matrices = _Matrices(combine.terms, gl.to_tensor(1), gl.to_tensor(-1), one)
    rows, present = slot_of(codes) * sums.top_k, (one << rows_of(codes).to(gl.int64)) - 1
    _add_tokens(tables, matrices, rows, present, targets, count, panel, combine.out.dtype.element_ty)
    return count_lanes(listed & crosses) * panel_columns(tables, panel) * 2


@gluon.jit
def _finish_tokens(
    sums: Sums, combine: Combine, healthy: gl.tensor, panel: gl.tensor, first: gl.tensor, count: gl.tensor
) -> None:
    """This rank's own, from the `first`. NaN after an abort, and for a bad id."""
    exchange, tables, indices = sums.exchange, sums.tables, first + lane()
    present = gl.where(healthy, gl.load(tables.reached + indices, lane() < count, 0), SPOILED)
    own = token_address(tables, exchange.data, exchange.rank * exchange.rows_per_rank)
    if combine.returned is None:
        matrices = _Matrices(exchange.data, exchange.rows_per_rank, gl.to_tensor(-1), own)
    else:
        matrices = _Matrices(combine.returned, combine.tokens, exchange.rank, own)
    targets = token_address(tables, combine.out, indices)
    _add_tokens(tables, matrices, indices, present, targets, count, panel, combine.out.dtype.element_ty)


@gluon.jit
def _cut(tokens: gl.tensor) -> gl.tuple:
    """How many go in a claim, and the claims. There is one even for none, so every rank signals and hears all."""
    size = gl.maximum(1, gl.minimum(32, gl.cdiv(tokens, _CLAIMS_PER_CTA * gl.num_programs(0))))
    return size, gl.maximum(1, gl.cdiv(tokens, size))


@gluon.jit
def add_panels(sums: Sums, combine: Combine, link: EmulatedLink | None, entry: Entry, TILING: gl.constexpr) -> None:
    """A warp's pushes of a panel share one fence. After an abort it goes on, to poison the rest."""
    exchange, abort_flag, tables, _ = sums
    pending, healthy = begin_add(tables, NEXT_SUM), entry.may_push
    repeated, rows = gl.where(healthy, gl.load(tables.repeated), 0), gl.load(tables.offsets + tables.experts)
    per_push, pushes = _cut(repeated)
    per_finish, finishes = _cut(combine.tokens)
    item = from_first_lane(pending)
    while item < gl.cdiv(tables.hidden_vectors * 8, PANEL_COLUMNS) * (pushes + finishes):
        panel = item // (pushes + finishes)
        start, done, booking = panel * (pushes + finishes), item * 0, item.to(gl.int64) * 0
        if healthy & (item < start + pushes):
            total = rows * gl.cdiv(panel_columns(tables, panel), TILING.block_n)
            healthy = acquire_rows(abort_flag, tables, PANELS + 2 * panel, total, TILING.block_m)
        while item < start + pushes:
            pending, first = begin_add(tables, NEXT_SUM), (item - start) * per_push
            if healthy:
                size_bytes = _push_sums(sums, combine, panel, first, gl.minimum(per_push, repeated - first))
                # With no sums, the flags alone still take the link's latency.
                booking = book_link(exchange, link, gl.maximum(1, size_bytes))
            item, done = from_first_lane(pending), done + 1
        if healthy & (done > 0):
            fence_release()
            healthy = wait_for_link(link, booking, abort_flag, exchange.rank)
            if healthy:
                if from_first_lane(begin_add(tables, PANELS + 2 * panel + 1, done)) + done == pushes:
                    release_panel(exchange, entry.epoch, panel)
        start += pushes
        if healthy & (item < start + finishes):
            healthy = acquire_panel(exchange, abort_flag, entry.epoch, panel, (item - start) * per_finish)
        while item < start + finishes:
            pending, first = begin_add(tables, NEXT_SUM), (item - start) * per_finish
            _finish_tokens(sums, combine, healthy, panel, first, gl.minimum(per_finish, combine.tokens - first))
            item = from_first_lane(pending)
