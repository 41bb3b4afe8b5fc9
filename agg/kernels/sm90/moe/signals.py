"""A warp's part in the ordering steps of a dispatch and a combine, each with the hazard that it prevents."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from agg.kernels.portable.moe.signals import LEFT
from agg.kernels.portable.moe.tables import Tables
from agg.kernels.protocol.exchange import PEER_FLAGS, TICKETS, Exchange, peer_word, sender
from agg.kernels.protocol.signals import FOR_PARTIAL, FOR_TILES, FOR_TOKENS, AbortFlag
from agg.kernels.sm90.instructions import (
    atomic,
    barrier,
    fence_acquire,
    fence_release,
    fence_release_locally,
    from_first_lane,
    lane,
    load_flag,
    load_wide_flag,
    now_ns,
    opaque,
    store_word,
    stride_over,
    warp_min,
)
from agg.kernels.sm90.signals import is_unset, keep_waiting, patient


class Lineup(NamedTuple):
    """A dispatch's A, in this rank's own memory: the token of each row."""

    rows: gl.tensor
    flags: gl.tensor  # per row, the epoch in which it was last written


@gluon.jit
def join_call(exchange: Exchange, abort_flag: AbortFlag) -> gl.tuple:
    """The epoch of the call that the launch before this one began, and whether that one's waits all succeeded."""
    word, raised = load_wide_flag(exchange.state + TICKETS), load_flag(abort_flag.raised)
    return (word >> 32).to(gl.int32), from_first_lane(raised) == 0


@gluon.jit
def begin_add(tables: Tables, counter: gl.tensor, amount: gl.tensor = 1) -> gl.tensor:
    """`from_first_lane` gives the count before. Only a running warp can claim, so none waits on an absent CTA."""
    return atomic("add.u32", tables.counters + counter, gl.to_tensor(amount))


@gluon.jit
def leave(tables: Tables, PARTITIONS: gl.constexpr) -> None:
    """So many of each CTA end here, even after an abort, so the last may clear the counters for the next call."""
    barrier()
    if gl.atomic_add(tables.counters + LEFT, 1, sem="acq_rel", scope="gpu") == PARTITIONS * gl.num_programs(0) - 1:
        for first in range(0, tables.counter_words, stride_over(tables.counter_words)):
            store_word(tables.counters + first + lane(), first * 0, first + lane() < tables.counter_words)


@gluon.jit
def acquire_rows(
    abort_flag: AbortFlag, tables: Tables, counter: gl.tensor, total: gl.tensor, BLOCK_M: gl.constexpr
) -> gl.tensor:
    """Of tiles that this rank's loaders have claimed, or are sure to. False if the abort came first.

    Every spare warp polls this one word, so they do it seldom while more than a wave of tiles is left.
    """
    since_ns, healthy = now_ns(), gl.to_tensor(True)
    left = total - from_first_lane(load_flag(tables.counters + counter))
    while healthy & (left != 0):
        if left > gl.num_programs(0) * BLOCK_M:
            gl.inline_asm_elementwise("nanosleep.u32 2000; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)
        healthy = keep_waiting(abort_flag, since_ns, FOR_TILES, total * 0, total * 0)
        left = total - from_first_lane(load_flag(tables.counters + counter))
    fence_acquire()
    return healthy


@gluon.jit
def _acquire(
    exchange: Exchange, abort_flag: AbortFlag, epoch: gl.tensor, awaited: gl.tuple, CAUSE: gl.constexpr,
    row: gl.tensor,
) -> gl.tensor:  # fmt: skip
    """Each lane has some pairs of a flag's address and the rank that sets it, or the world's size for none."""
    since_ns, late, healthy = now_ns(), gl.to_tensor(0), gl.to_tensor(True)
    while healthy & (late < exchange.world):
        late = exchange.world
        for index in gl.static_range(len(awaited)):
            missing = is_unset(load_flag(awaited[index][0]), epoch)
            late = gl.where(missing, gl.minimum(late, awaited[index][1]), late)
        late = warp_min(late)
        if late < exchange.world:
            healthy = keep_waiting(abort_flag, since_ns, CAUSE, late, row)
    fence_acquire()
    return healthy


@gluon.jit
def acquire_tokens(exchange: Exchange, abort_flag: AbortFlag, epoch: gl.tensor, slot: gl.tensor) -> gl.tensor:
    """Until its flag is set, a lane's `slot` holds an earlier call's token. This rank's own need no wait."""
    source = slot // exchange.rows_per_rank
    # Otherwise LLVM gives the lanes that have own tokens a loop to themselves.
    awaited = exchange.flags + slot, opaque(gl.where(source == exchange.rank, exchange.world, source))
    return _acquire(exchange, abort_flag, epoch, (awaited,), FOR_TOKENS, gl.to_tensor(0))


@gluon.jit
def release_lined_up(lineup: Lineup, epoch: gl.tensor, row: gl.tensor, rows: gl.tensor) -> None:
    """The fence puts every lane's stores of these rows before their flags."""
    fence_release_locally()
    store_word(lineup.flags + row + lane(), epoch, lane() < rows)


@gluon.jit
def acquire_lined_up(
    exchange: Exchange, abort_flag: AbortFlag, lineup: Lineup, epoch: gl.tensor, row: gl.tensor, rows: gl.tensor,
    TILING: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Until its flag is set, a row holds an earlier call's. The warp that owes it knows which peer is late."""
    awaited: gl.tuple = ()
    for first in gl.static_range(0, TILING.block_m, 32):
        awaited += ((lineup.flags + row + gl.minimum(first + lane(), rows - 1), exchange.rank),)
    return _acquire(exchange, patient(abort_flag, 2), epoch, awaited, FOR_TILES, row)


@gluon.jit
def release_panel(exchange: Exchange, epoch: gl.tensor, panel: gl.tensor) -> None:
    """Tell every rank, also one that has no token here, that these columns of its sums are whole."""
    fence_release()
    for first in range(0, exchange.world, stride_over(exchange.world)):
        peer = gl.minimum(first + lane(), exchange.world - 1)
        flags = gl.load(peer_word(exchange, peer, PEER_FLAGS))
        store_word(flags + 4 * (panel * exchange.world + sender(exchange, peer)), epoch, peer == first + lane())


@gluon.jit
def acquire_panel(
    exchange: Exchange, abort_flag: AbortFlag, epoch: gl.tensor, panel: gl.tensor, row: gl.tensor
) -> gl.tensor:
    """Until a source's flag is set, these columns of its part of the buffer hold an earlier call's."""
    flags, last = exchange.flags + panel * exchange.world, exchange.world - 1
    near, far = gl.minimum(lane(), last), gl.minimum(lane() + 32, last)
    return _acquire(exchange, abort_flag, epoch, ((flags + near, near), (flags + far, far)), FOR_PARTIAL, row)
