"""The kernel of GEMM + all-reduce: a reduce-scatter's GEMM, and a queue of what follows it for any warp."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from agg.kernels.protocol.all_reduce import Epilogue
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import NEXT_CHUNK, Exchange
from agg.kernels.protocol.signals import AbortFlag
from agg.kernels.sm90.channel import allocate_barriers, allocate_channel, make_barriers, make_channel, receive
from agg.kernels.sm90.entry import read_entry
from agg.kernels.sm90.gemm_ar.finish_role import Parts, finish_part, normalise_part
from agg.kernels.sm90.gemm_ar.last_shot import LastShot, push_sums, push_tiles_to_all
from agg.kernels.sm90.gemm_rs import (
    TILES_IN_FLIGHT,
    Call,
    Product,
    enter,
    load_tiles,
    push_tiles_to_owners,
    signal_tiles,
    wait_for_last_load,
)
from agg.kernels.sm90.instructions import from_first_lane
from agg.kernels.sm90.pipeline import CONSUMER_ROWS, allocate_pipeline
from agg.kernels.sm90.reduce_role import Reduce
from agg.kernels.sm90.signals import begin_claim
from agg.kernels.sm90.tracing import Trace, record_end


class Queue(NamedTuple):
    """Level by level down the shards: this rank's sums of a level, and then every rank's rows of the level above.

    So no sum, on any rank, follows a wait for its own rows. One shot has one level, and no sums. Last come the
    norms of rows that are in several parts.
    """

    level_rows: gl.tensor  # of each shard
    level_items: gl.tensor  # the `Reduce.strips` sums, and the rows' parts
    norms_from: gl.tensor
    items: gl.tensor


class _AfterGemm(NamedTuple):
    shot: LastShot
    epilogue: Epilogue
    parts: Parts
    queue: Queue


@gluon.jit
def _do_item(
    call: Call, after: _AfterGemm, epoch: gl.tensor, healthy: gl.tensor, item: gl.tensor, TILING: gl.constexpr
) -> gl.tensor:
    queue, parts, sums, rows = after.queue, after.parts, call.reduce.strips, call.exchange.rows_per_rank
    # The first level has no rows above it, and none has sums after the last.
    place = item + gl.where(item < sums, 0, queue.level_items - sums)
    place += gl.where(place < queue.norms_from, 0, sums)
    top, index = place // queue.level_items * queue.level_rows, place % queue.level_items
    is_norm, squares = item >= queue.norms_from, gl.to_tensor(0.0)
    of_parts = gl.where(is_norm, item - queue.norms_from, index - sums)
    row, part, normalises = of_parts // parts.count, of_parts % parts.count, is_norm
    if of_parts < 0:
        if TILING.shots == 2:
            if healthy:
                healthy = push_sums(call, after.shot, epoch, top, index, TILING)
    elif is_norm == 0:
        owners = call.exchange.world if TILING.shots == 2 else 1
        down = top - queue.level_rows + row // owners
        row = row % owners * rows + down
        if down < rows:
            squares, healthy = finish_part(
                call, after.shot, after.epilogue, parts, epoch, healthy, row, part, TILING
            )
            normalises = (parts.count == 1) & (row < after.epilogue.m)
    if after.epilogue.norm_weight is not None:
        if normalises:
            healthy = normalise_part(call, after.epilogue, parts, epoch, healthy, row, part, squares, TILING)
    return healthy


@gluon.jit
def _work_through_queue(call: Call, after: _AfterGemm, joins: gl.tensor, TILING: gl.constexpr) -> None:
    """Every warp of a CTA that communicates, and those that `join`. After an abort they poison the rest."""
    epoch, communicates, healthy = read_entry(call.entry)
    if joins | communicates:
        if after.shot.inbox != 0:
            wait_for_last_load(call)
        # With a warp for each item, none asks again: that would keep the call open for another trip to memory.
        asks_again = after.queue.items > call.reduce.warps
        claims = call.reduce.warps + gl.where(asks_again, after.queue.items, 0)
        item = from_first_lane(begin_claim(call.exchange, NEXT_CHUNK, claims))
        # What would be hoisted for every kind of item leaves no registers for the loads.
        while tl.condition(item < after.queue.items, disable_licm=True):
            healthy = _do_item(call, after, epoch, healthy, item, TILING)
            item = after.queue.items
            if asks_again:
                item = from_first_lane(begin_claim(call.exchange, NEXT_CHUNK, claims))
    record_end(call.trace)


@gluon.jit
def _consumer(call: Call, after: _AfterGemm, CONSUMER: gl.constexpr, TILING: gl.constexpr) -> None:
    if TILING.block_m > CONSUMER * CONSUMER_ROWS:
        if TILING.shots == 1:
            push_tiles_to_all(call, after.shot, CONSUMER, TILING)
        else:
            push_tiles_to_owners(call, CONSUMER, TILING)
    _work_through_queue(call, after, call.product.rejoin != 0, TILING)


@gluon.jit
def _spare_warps(call: Call, after: _AfterGemm, TILING: gl.constexpr) -> None:
    _work_through_queue(call, after, gl.to_tensor(not TILING.whole_ctas), TILING)


@gluon.jit
def _signaller(call: Call, shot: LastShot, TILING: gl.constexpr) -> None:
    """Tiles in an inbox need no flags, but the loader waits until their notices have been read."""
    entry, turn = enter(call, TILING), gl.to_tensor(0)
    if (shot.inbox == 0) | (TILING.shots == 2):
        signal_tiles(call, entry, TILING)
    else:
        while receive(call.notices, turn)[0] >= 0:
            turn += 1


@gluon.jit
def gemm_all_reduce_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, last: Exchange, inbox: gl.tensor,
    product: Product, reduce: Reduce, epilogue: Epilogue, parts: Parts, queue: Queue, trace: Trace | None,
    a: tma.tensor_descriptor, a_bands: tma.tensor_descriptor, weight: tma.tensor_descriptor, TILING: gl.constexpr,
) -> None:  # fmt: skip
    after = _AfterGemm(LastShot(last, inbox), epilogue, parts, queue)
    call = Call(
        exchange, abort_flag, link, product, reduce, trace, make_channel(1, 1), make_barriers(1, 1),
        allocate_channel(TILES_IN_FLIGHT), allocate_barriers(TILES_IN_FLIGHT), allocate_pipeline(a, weight, TILING),
        allocate_barriers(1),
    )  # fmt: skip
    gl.warp_specialize(
        [
            (_consumer, (call, after, 0, TILING)),
            (_consumer, (call, after, 1, TILING)),
            (_spare_warps, (call, after, TILING)),
            (load_tiles, (call, a, a_bands, weight, TILING)),
            (_signaller, (call, after.shot, TILING)),
        ],
        [4, 2, 1, 1],
        [TILING.consumer_registers, TILING.spare_registers, TILING.spare_registers, TILING.spare_registers],
    )
