"""All-gather + GEMM: each rank pushes its shard to all, and a tile follows its rows along K as they land."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import NEXT_TILE, PIECE_VECTORS, Exchange, block_in_turn
from agg.kernels.protocol.inter_node import arriving_block
from agg.kernels.protocol.signals import AbortFlag
from agg.kernels.protocol.tile_order import swizzle
from agg.kernels.protocol.trace_events import COMPUTING, COPYING, WAITING
from agg.kernels.sm90.arrivals import acquire_rows, pieces_of
from agg.kernels.sm90.channel import (
    Channel,
    allocate_barriers,
    allocate_channel,
    arrive,
    init_barriers,
    init_channel,
    make_barriers,
    make_channel,
    post,
    receive,
    wait_for_barriers,
)
from agg.kernels.sm90.entry import begin_entry, enter_beside, finish_entry, read_entry
from agg.kernels.sm90.epilogue import (
    SplitK,
    TileScales,
    add_parts,
    poisoned,
    rows_of,
    scaled,
    store_part,
    store_subtile,
)
from agg.kernels.sm90.instructions import fence_before_tma, from_first_lane
from agg.kernels.sm90.pipeline import (
    CONSUMER_ROWS,
    SUBTILE_COLUMNS,
    Pipeline,
    allocate_pipeline,
    bands_of,
    init_pipeline,
    load_rows,
    load_weight,
    load_whole_rows,
    multiply_tile,
    next_stage,
)
from agg.kernels.sm90.push_role import Push, push_shard
from agg.kernels.sm90.signals import begin_claim
from agg.kernels.sm90.tracing import Trace, record_end, record_event


class InterNode(NamedTuple):
    """Between nodes, the portable gather runs beside this kernel, and does all but the GEMM."""

    gather_ctas: gl.tensor
    local_world: gl.tensor


class Product(NamedTuple):
    """An item is a whole tile, or one part of a split one."""

    n: gl.tensor
    steps: gl.tensor  # along K
    whole_tiles: gl.tensor
    items: gl.tensor
    dealt: gl.tensor  # the items that go by CTA index: one for each, or none
    group_m: gl.tensor
    own_first: gl.tensor  # 0 if the own shard's tiles go with the others, and wait for its pushed rows as those do
    comm_ctas: gl.tensor
    rejoin: gl.tensor
    split: SplitK
    scales: TileScales | None
    inter_node: InterNode | None


class _Call(NamedTuple):
    exchange: Exchange
    abort_flag: AbortFlag
    link: EmulatedLink | None
    push: Push
    product: Product
    trace: Trace | None
    entry: Channel
    ready: gl.shared_memory_descriptor  # the loader has initialised the barriers below
    notices: (
        Channel  # per item: its row (negative after the last), column, number, and if the last one got its rows
    )
    arrivals: Channel  # how many segments of the item's rows are there
    wants_item: gl.shared_memory_descriptor  # the loader is near an item's end
    pushed: gl.shared_memory_descriptor  # the consumers of a CTA that communicates are free
    pipeline: Pipeline


@gluon.jit
def _tile_coordinates(exchange: Exchange, product: Product, item: gl.tensor, TILING: gl.constexpr) -> gl.tuple:
    """The own shard's tiles come first, and the others in the order that their rows are pushed."""
    tile = gl.where(
        item < product.whole_tiles, item, product.whole_tiles + (item - product.whole_tiles) // product.split.parts
    )
    columns, own = gl.cdiv(product.n, TILING.block_n), product.own_first * exchange.rows_per_rank // TILING.block_m
    is_own = tile < own * columns
    blocks = gl.where(is_own, own, gl.cdiv(exchange.world * exchange.rows_per_rank, TILING.block_m) - own)
    turn, column = swizzle(gl.where(is_own, tile, tile - own * columns), blocks, columns, product.group_m)
    if product.inter_node is not None:
        turn += gl.where(is_own, 0, own)
        block = arriving_block(exchange, product.inter_node.local_world, turn, TILING.block_m)
    elif product.own_first == 0:
        block = turn
    elif is_own:
        block = gl.cdiv(exchange.rank * exchange.rows_per_rank, TILING.block_m) + turn
    else:
        block = block_in_turn(exchange, turn, exchange.world - 1, TILING.block_m)
    return block * TILING.block_m, column * TILING.block_n


@gluon.jit
def _row_scales(call: _Call, scales: TileScales, rows: gl.tensor) -> gl.tensor:
    exchange, m = call.exchange, call.exchange.world * call.exchange.rows_per_rank
    own_rows = rows - exchange.rank * exchange.rows_per_rank
    landed = (exchange.data + m.to(gl.int64) * call.push.row_vectors * 4).to(scales.a.dtype)
    places = gl.where(
        (own_rows >= 0) & (own_rows < exchange.rows_per_rank), scales.a + own_rows * scales.a_stride, landed + rows
    )
    return gl.load(places, rows < m, 0.0, cache_modifier=".cg")


@gluon.jit
def _steps_of(product: Product, item: gl.tensor) -> gl.tuple:
    """An item's first step, the stride between its steps, and their number."""
    first, stride, count = gl.to_tensor(0), gl.to_tensor(1), product.steps
    if item >= product.whole_tiles:
        first, stride = (item - product.whole_tiles) % product.split.parts, product.split.parts
        count = gl.cdiv(product.steps - first, stride)
    return first, stride, count


@gluon.jit
def _rows_from(call: _Call, row: gl.tensor, TILING: gl.constexpr) -> gl.tuple:
    """The end of a tile's rows, and whether all are in the own shard, which is read where it lies."""
    exchange = call.exchange
    end_row = gl.minimum(row + TILING.block_m, exchange.world * exchange.rows_per_rank)
    own_row = exchange.rank * exchange.rows_per_rank
    return end_row, (row >= own_row) & (end_row <= own_row + call.product.own_first * exchange.rows_per_rank)


@gluon.jit
def _bands_from(call: _Call, row: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """The own shard has no descriptor for bands."""
    end_row, is_own = _rows_from(call, row, TILING)
    return bands_of(gl.where(is_own, TILING.block_m, end_row - row), TILING)


@gluon.jit
def _scheduler(call: _Call, TILING: gl.constexpr) -> None:
    """Claims items, and watches their rows land, so that the loader never waits for memory.

    The pushes wait for its entry, so that comes first. Nothing waits for a tile, so one may be dealt out by index.
    """
    exchange, product, zero = call.exchange, call.product, gl.to_tensor(0)
    if product.inter_node is None:
        # The first tickets push: producers run before anything waits for them.
        begun = begin_entry(exchange, call.abort_flag)
        epoch, pushes, _ = finish_entry(exchange, call.abort_flag, begun, zero, product.comm_ctas, call.entry)
    else:
        epoch, pushes, _ = enter_beside(exchange, product.inter_node.gather_ctas, call.entry)
    wait_for_barriers(call.ready)
    segments = gl.cdiv(call.push.row_vectors, PIECE_VECTORS)
    item, claims = gl.program_id(0), product.items + gl.num_programs(0) - product.dealt
    multiplies = gl.to_tensor(True)
    if TILING.whole_ctas:
        mbarrier.wait(call.pushed.index(0), 0)
        multiplies = (pushes == 0) | (product.rejoin != 0)
        claims -= gl.where(product.rejoin != 0, 0, product.comm_ctas)
    if product.dealt == 0:
        item = product.items
        if multiplies:
            item = from_first_lane(begin_claim(exchange, NEXT_TILE, claims))
    turn, posts, healthy, goes_on = zero, zero, gl.to_tensor(True), gl.to_tensor(True)
    while goes_on:
        row, column = _tile_coordinates(exchange, product, gl.minimum(item, product.items - 1), TILING)
        goes_on = item < product.items
        post(call.notices, turn, (gl.where(goes_on, row, -1), column, item, healthy))
        end_row, is_own = _rows_from(call, row, TILING)
        arrived = gl.where(goes_on & (is_own == 0), 0, segments)
        pieces = pieces_of(exchange, row, end_row)
        while arrived < segments:
            landed = zero
            if healthy:
                landed = acquire_rows(exchange, call.abort_flag, call.push.row_vectors, epoch, row, pieces, arrived)
            healthy = landed > arrived
            arrived = gl.where(healthy, landed, segments)
            post(call.arrivals, posts, (arrived,))
            posts += 1
        item = product.dealt
        if goes_on & (product.dealt < product.items):
            mbarrier.wait(call.wants_item.index(0), turn & 1)
            item += from_first_lane(begin_claim(exchange, NEXT_TILE, claims))
        turn += 1


@gluon.jit
def _init_barriers(call: _Call, TILING: gl.constexpr) -> None:
    init_channel(call.notices, TILING.block_m // CONSUMER_ROWS + 1)
    init_channel(call.arrivals, 1)
    init_barriers(call.wants_item, 1)
    init_barriers(call.pushed, 2)
    init_pipeline(call.pipeline, TILING)
    arrive(call.ready.index(0))


@gluon.jit
def _loader(
    call: _Call, shard: tma.tensor_descriptor, gathered: tma.tensor_descriptor,
    gathered_bands: tma.tensor_descriptor, weight: tma.tensor_descriptor, TILING: gl.constexpr,
) -> None:  # fmt: skip
    _init_barriers(call, TILING)
    exchange, pipeline, zero = call.exchange, call.pipeline, gl.to_tensor(0)
    per_segment: gl.constexpr = PIECE_VECTORS * 128 // (TILING.block_k * shard.dtype.primitive_bitwidth)
    events, segments = record_event(call.trace, zero, WAITING), gl.cdiv(call.push.row_vectors, PIECE_VECTORS)
    if TILING.whole_ctas:
        if read_entry(call.entry).communicates:
            events = record_event(call.trace, events, COPYING)
    row, column, item, _ = receive(call.notices, zero)
    if row >= 0:
        events = record_event(call.trace, events, COMPUTING)
    # The weight fills every stage before the first wait for A.
    step, stride, left = _steps_of(call.product, item)
    opened = gl.where(row < 0, 0, gl.minimum(TILING.stages, left))
    bands = _bands_from(call, row, TILING)
    for stage in range(opened):
        load_weight(pipeline, (stage, zero), weight, column, step + stage * stride, bands, TILING)
    cursor, turn, receipts = (zero, zero), zero, zero
    while row >= 0:
        is_own = _rows_from(call, row, TILING)[1]
        arrived, wants_at = gl.where(is_own, segments, 0), gl.minimum(left, TILING.stages)
        while left > 0:
            if opened <= 0:
                load_weight(pipeline, cursor, weight, column, step, bands, TILING)
            arrive(call.wants_item.index(0), left == wants_at)
            # The last step takes all that is left, which a part of a split tile may not need.
            needed = gl.where(left == 1, segments - 1, step // per_segment)
            if arrived <= needed:
                events = record_event(call.trace, events, WAITING)
                while arrived <= needed:
                    arrived, receipts = receive(call.arrivals, receipts)[0], receipts + 1
                fence_before_tma()
                events = record_event(call.trace, events, COMPUTING)
            if is_own:
                load_whole_rows(pipeline, cursor, shard, row - exchange.rank * exchange.rows_per_rank, step, TILING)
            else:
                load_rows(pipeline, cursor, gathered, gathered_bands, row, step, bands, TILING)
            step, left, opened, cursor = step + stride, left - 1, opened - 1, next_stage(cursor, TILING)
        turn += 1
        row, column, item, _ = receive(call.notices, turn)
        step, stride, left = _steps_of(call.product, item)
        bands = _bands_from(call, row, TILING)


@gluon.jit
def _multiply_tiles(
    call: _Call, out: tma.tensor_descriptor, staging: gl.shared_memory_descriptor, CONSUMER: gl.constexpr,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    product, zero = call.product, gl.to_tensor(0)
    notice, cursor, turn = receive(call.notices, zero), (zero, zero), zero
    while notice[0] >= 0:
        row, column, item = notice[0] + CONSUMER * CONSUMER_ROWS, notice[1], notice[2]
        part, parts, steps = _steps_of(product, item)
        strip = (item - product.whole_tiles) // parts * (TILING.block_m // CONSUMER_ROWS) + CONSUMER
        subtiles, cursor = multiply_tile(call.pipeline, cursor, steps, CONSUMER, TILING)
        turn += 1
        notice = receive(call.notices, turn)
        if product.scales is not None:
            subtiles = scaled(
                subtiles,
                _row_scales(call, product.scales, row + rows_of(subtiles[0])),
                product.scales,
                column,
                product.n,
            )
        subtiles = poisoned(subtiles, notice[3] != 0)
        if parts == 1:
            for index in gl.static_range(len(subtiles)):
                store_subtile(out, staging, subtiles[index], row, column, index, TILING.transposed_out)
        elif store_part(call.exchange, product.split, subtiles, strip, part):
            for index in range(len(subtiles)):
                subtile = add_parts(product.split, subtiles[0], strip * len(subtiles) + index)
                store_subtile(out, staging, subtile, row, column, index, TILING.transposed_out)
    tma.store_wait(0)


@gluon.jit
def _pusher(call: _Call, TILING: gl.constexpr) -> None:
    pushes = gl.to_tensor(True)
    if TILING.whole_ctas:
        pushes = read_entry(call.entry).communicates
    if pushes:
        push_shard(call.exchange, call.abort_flag, call.link, call.push, call.entry, TILING)


@gluon.jit
def _consumer(
    call: _Call, out: tma.tensor_descriptor, staging: gl.shared_memory_descriptor, CONSUMER: gl.constexpr,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    wait_for_barriers(call.ready)
    if TILING.whole_ctas:
        _pusher(call, TILING)
        arrive(call.pushed.index(0))
    if TILING.block_m > CONSUMER * CONSUMER_ROWS:
        _multiply_tiles(call, out, staging, CONSUMER, TILING)
        record_end(call.trace)


@gluon.jit
def all_gather_gemm_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, push: Push, product: Product,
    trace: Trace | None, shard: tma.tensor_descriptor, gathered: tma.tensor_descriptor,
    gathered_bands: tma.tensor_descriptor, weight: tma.tensor_descriptor, out: tma.tensor_descriptor,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    call = _Call(
        exchange, abort_flag, link, push, product, trace, make_channel(1, 1), make_barriers(1, 1),
        allocate_channel(2), allocate_channel(2), allocate_barriers(1), allocate_barriers(1),
        allocate_pipeline(shard, weight, TILING),
    )  # fmt: skip
    shape: gl.constexpr = [1 if TILING.block_n <= SUBTILE_COLUMNS else 2, out.block_shape[0], out.block_shape[1]]
    upper = gl.allocate_shared_memory(out.dtype, shape, out.layout)
    lower = upper if TILING.block_m == CONSUMER_ROWS else gl.allocate_shared_memory(out.dtype, shape, out.layout)
    gl.warp_specialize(
        [
            (_consumer, (call, out, upper, 0, TILING)),
            (_consumer, (call, out, lower, 1, TILING)),
            (_pusher, (call, TILING)),
            (_loader, (call, shard, gathered, gathered_bands, weight, TILING)),
            (_scheduler, (call, TILING)),
        ],
        [4, 2, 1, 1],
        [TILING.consumer_registers, TILING.spare_registers, TILING.spare_registers, TILING.spare_registers],
    )
