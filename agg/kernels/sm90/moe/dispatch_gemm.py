"""Dispatch + grouped GEMM, after the portable launch that routes. Spare warps send tokens, and line up the rows."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from agg.kernels.portable.moe.dispatch_gemm import Dispatch
from agg.kernels.portable.moe.groups import locate_tile
from agg.kernels.portable.moe.signals import NEXT_TILE
from agg.kernels.portable.moe.tables import Tables, Tokens
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import Exchange
from agg.kernels.protocol.signals import AbortFlag
from agg.kernels.protocol.trace_events import COMPUTING, WAITING
from agg.kernels.sm90.channel import Channel, allocate_barriers, arrive, make_barriers, make_channel, post, receive
from agg.kernels.sm90.epilogue import poisoned
from agg.kernels.sm90.instructions import fence_before_tma, from_first_lane, tma_load
from agg.kernels.sm90.moe.line_up_role import line_up_rows
from agg.kernels.sm90.moe.send_role import send_tokens
from agg.kernels.sm90.moe.signals import Lineup, acquire_lined_up, begin_add, join_call, leave
from agg.kernels.sm90.moe.tiles import load_groups, store_rows, stored_rows
from agg.kernels.sm90.pipeline import (
    CONSUMER_ROWS,
    Pipeline,
    bands_of,
    init_pipeline,
    load_rows,
    multiply_rows,
    next_stage,
    open_stage,
)
from agg.kernels.sm90.tracing import Trace, record_end, record_event

# The partitions that claim work: the scheduler and the two spare warps.
_LEAVING = gl.constexpr(3)


class _Call(NamedTuple):
    exchange: Exchange
    abort_flag: AbortFlag
    link: EmulatedLink | None
    tables: Tables
    x: gl.tensor
    emulated: Tokens | None
    dispatch: Dispatch
    lineup: Lineup
    trace: Trace | None
    notices: Channel  # per tile: its rows (0 after the last), first row, column and expert
    arrivals: Channel  # per tile: whether its rows came before the abort
    wants_tile: gl.shared_memory_descriptor  # the loader is near a tile's end
    pipeline: Pipeline


@gluon.jit
def _steps(call: _Call, TILING: gl.constexpr) -> gl.tensor:
    return gl.cdiv(call.tables.hidden_vectors * 8, TILING.block_k)


@gluon.jit
def _scheduler(call: _Call, COLUMNS: gl.constexpr, EXPERT_LANES: gl.constexpr, TILING: gl.constexpr) -> None:
    """Claims tiles, each for so many COLUMNS of the output, and watches their rows being lined up."""
    exchange, tables, turn = call.exchange, call.tables, gl.to_tensor(0)
    pending = begin_add(tables, NEXT_TILE)
    epoch, healthy = join_call(exchange, call.abort_flag)
    groups, columns = load_groups(tables, EXPERT_LANES, TILING), gl.cdiv(call.dispatch.out_vectors * 8, COLUMNS)
    tiles, item = gl.where(healthy, groups.blocks * columns, 0), from_first_lane(pending)
    while item < tiles:
        tile = locate_tile(groups, item, columns, call.dispatch.group_m, exchange.world, TILING)
        post(call.notices, turn, (tile.rows, tile.row, tile.column_block * COLUMNS, tile.expert))
        if healthy:
            healthy = acquire_lined_up(exchange, call.abort_flag, call.lineup, epoch, tile.row, tile.rows, TILING)
        post(call.arrivals, turn, (healthy,))
        mbarrier.wait(call.wants_tile.index(0), turn & 1)
        item, turn = from_first_lane(begin_add(tables, NEXT_TILE)), turn + 1
    post(call.notices, turn, (turn * 0,))
    leave(tables, _LEAVING)


@gluon.jit
def _load_weight(
    pipeline: Pipeline, cursor: gl.tuple, weight: tma.tensor_descriptor, notice: gl.tuple, step: gl.tensor,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    """Into a stage that it opens. A gated tile has columns of the gate, and then the same ones of up."""
    corner = [notice[3] * weight.block_shape[0], notice[2], step * TILING.block_k]
    open_stage(pipeline, cursor, bands_of(notice[0], TILING), TILING)
    tma_load(
        weight, corner, pipeline.full.index(cursor[0]), pipeline.weight.index(cursor[0]).reshape(weight.block_shape)
    )


@gluon.jit
def _loader(
    call: _Call, a: tma.tensor_descriptor, a_bands: tma.tensor_descriptor, weight: tma.tensor_descriptor,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    pipeline, steps, zero = call.pipeline, _steps(call, TILING), gl.to_tensor(0)
    events, notice = record_event(call.trace, zero, WAITING), receive(call.notices, zero)
    # The weight fills every stage before the first wait for rows.
    opened = gl.where(notice[0] > 0, gl.minimum(TILING.stages, steps), 0)
    for stage in range(opened):
        _load_weight(pipeline, (stage, zero), weight, notice, stage, TILING)
    cursor, turn = (zero, zero), zero
    while notice[0] > 0:
        events = record_event(call.trace, events, WAITING)
        receive(call.arrivals, turn)
        fence_before_tma()
        events = record_event(call.trace, events, COMPUTING)
        for step in range(steps):
            if step >= opened:
                _load_weight(pipeline, cursor, weight, notice, step, TILING)
            load_rows(pipeline, cursor, a, a_bands, notice[1], step, bands_of(notice[0], TILING), TILING)
            arrive(call.wants_tile.index(0), step == gl.maximum(0, steps - TILING.stages))
            cursor = next_stage(cursor, TILING)
        turn, opened = turn + 1, zero
        notice = receive(call.notices, turn)


@gluon.jit
def _activated(subtiles: gl.tuple) -> gl.tuple:
    """The left half's SiLU, times the right half."""
    if len(subtiles) == 1:
        left, right = gl.split(subtiles[0].reshape(CONSUMER_ROWS, 2, subtiles[0].shape[1] // 2).permute(0, 2, 1))
        halves = left, right
    else:
        halves = subtiles
    results: gl.tuple = ()
    for index in gl.static_range(len(halves) // 2):
        results += (halves[index] / (1 + gl.exp(-halves[index])) * halves[len(halves) // 2 + index],)
    return results


@gluon.jit
def _consumer(call: _Call, CONSUMER: gl.constexpr, GATED: gl.constexpr, TILING: gl.constexpr) -> None:
    if TILING.block_m > CONSUMER * CONSUMER_ROWS:
        dispatch, steps, zero = call.dispatch, _steps(call, TILING), gl.to_tensor(0)
        notice, cursor, turn = receive(call.notices, zero), (zero, zero), zero
        while notice[0] > 0:
            healthy = receive(call.arrivals, turn)[0] != 0
            subtiles, cursor = multiply_rows(call.pipeline, cursor, steps, notice[0], CONSUMER, TILING)
            results = poisoned(_activated(subtiles) if GATED else subtiles, healthy)
            rows = notice[1] + stored_rows(results[0].shape[1], CONSUMER)
            starts = dispatch.out.to(gl.int64) + rows.to(gl.int64) * dispatch.out_vectors * 16 + notice[2] * 2
            real = rows < gl.minimum(notice[1] + notice[0], dispatch.out_rows)
            store_rows(results, starts, real, dispatch.out_vectors - notice[2] // 8, dispatch.out.dtype.element_ty)
            turn += 1
            notice = receive(call.notices, turn)
        record_end(call.trace)


@gluon.jit
def _row_copier(call: _Call, TILING: gl.constexpr) -> None:
    line_up_rows(call.exchange, call.abort_flag, call.tables, call.x, call.lineup, TILING.vectors)
    leave(call.tables, _LEAVING)


@gluon.jit
def _sender(call: _Call, TILING: gl.constexpr) -> None:
    """It sends first, so that no peer waits for a warp that is waiting for that peer."""
    chunk_rows = call.dispatch.chunk_rows
    send_tokens(
        call.exchange, call.abort_flag, call.link, call.tables, call.x, call.emulated, chunk_rows, TILING.vectors
    )
    _row_copier(call, TILING)


@gluon.jit
def dispatch_gemm_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, tables: Tables, x: gl.tensor,
    emulated: Tokens | None, dispatch: Dispatch, lineup: Lineup, trace: Trace | None, a: tma.tensor_descriptor,
    a_bands: tma.tensor_descriptor, weight: tma.tensor_descriptor, EXPERT_LANES: gl.constexpr, TILING: gl.constexpr,
) -> None:  # fmt: skip
    readers: gl.constexpr = TILING.block_m // CONSUMER_ROWS + 1
    columns: gl.constexpr = weight.block_shape[1]
    spare: gl.constexpr = TILING.spare_registers
    gated: gl.constexpr = weight.block_shape[0] == 2
    pipeline = Pipeline(
        gl.allocate_shared_memory(a.dtype, [TILING.stages, TILING.block_m, TILING.block_k], a.layout),
        gl.allocate_shared_memory(a.dtype, [TILING.stages, TILING.block_n, TILING.block_k], a.layout),
        allocate_barriers(TILING.stages),
        allocate_barriers(TILING.stages),
    )
    call = _Call(
        exchange, abort_flag, link, tables, x, emulated, dispatch, lineup, trace, make_channel(2, readers),
        make_channel(2, readers), make_barriers(1, 1), pipeline,
    )  # fmt: skip
    init_pipeline(pipeline, TILING)
    gl.warp_specialize(
        [
            (_consumer, (call, 0, gated, TILING)),
            (_consumer, (call, 1, gated, TILING)),
            (_sender, (call, TILING)),
            (_row_copier, (call, TILING)),
            (_loader, (call, a, a_bands, weight, TILING)),
            (_scheduler, (call, columns, EXPERT_LANES, TILING)),
        ],
        [4, 1, 1, 1, 1],
        [TILING.consumer_registers, spare, spare, spare, spare],
    )
