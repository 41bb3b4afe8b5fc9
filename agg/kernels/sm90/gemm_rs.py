"""GEMM + reduce-scatter: the epilogue pushes each row to its owner, where other warps add the ranks' sums up.

All ranks take the tiles in one order, a row block of every shard at a time. A strip's partial sums thus all land
at about the same moment. An all-reduce has the same GEMM. In one shot, every rank owns all its rows.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import (
    CELL_COLUMNS,
    CELL_ROWS,
    NEXT_TILE,
    PEER_DATA,
    PEER_FLAGS,
    Exchange,
    block_in_turn,
    cell_flag,
    peer_word,
    sender,
)
from agg.kernels.protocol.signals import AbortFlag
from agg.kernels.protocol.tile_order import swizzle
from agg.kernels.protocol.trace_events import COMPUTING, COPYING, SUMMING
from agg.kernels.sm90.channel import (
    Channel,
    allocate_barriers,
    allocate_channel,
    arrive,
    init_barriers,
    init_channel,
    make_barriers,
    make_channel,
    peek,
    post,
    receive,
    release,
    wait_for_barriers,
    wait_for_readers,
)
from agg.kernels.sm90.entry import Entry, begin_entry, finish_entry, read_entry
from agg.kernels.sm90.epilogue import TileScales, rows_of, scaled
from agg.kernels.sm90.instructions import fence_release, from_first_lane, lane, store_word
from agg.kernels.sm90.pipeline import (
    CONSUMER_ROWS,
    SUBTILE_COLUMNS,
    Pipeline,
    allocate_pipeline,
    bands_of,
    init_pipeline,
    load_rows,
    load_weight,
    multiply_tile,
    next_stage,
)
from agg.kernels.sm90.reduce_role import Reduce, reduce_strips
from agg.kernels.sm90.signals import begin_claim, book_link, wait_for_link
from agg.kernels.sm90.tracing import Trace, record_end, record_event
from agg.kernels.sm90.vectors import narrow_block, store_block

# Tiles that a CTA can have between their claim and their flags.
TILES_IN_FLIGHT = gl.constexpr(4)


class Product(NamedTuple):
    steps: gl.tensor  # along K
    tiles: gl.tensor
    group_m: gl.tensor
    comm_ctas: gl.tensor
    rejoin: gl.tensor
    scales: TileScales | None


class Call(NamedTuple):
    exchange: Exchange
    abort_flag: AbortFlag
    link: EmulatedLink | None
    product: Product
    reduce: Reduce
    trace: Trace | None
    entry: Channel
    ready: gl.shared_memory_descriptor  # the loader has initialised the barriers below
    notices: Channel  # per tile: its row, negative after the last, and its column
    pushed: gl.shared_memory_descriptor  # per notice: the consumers have stored its tile, or for an inbox have it
    pipeline: Pipeline
    loaded: gl.shared_memory_descriptor  # this CTA has no more tiles to load


@gluon.jit
def _init_barriers(call: Call, TILING: gl.constexpr) -> None:
    consumers: gl.constexpr = TILING.block_m // CONSUMER_ROWS
    init_channel(call.notices, consumers + 1)
    init_barriers(call.pushed, consumers)
    init_barriers(call.loaded, 1)
    init_pipeline(call.pipeline, TILING)
    arrive(call.ready.index(0))


@gluon.jit
def _product_rows(exchange: Exchange, TILING: gl.constexpr) -> gl.tensor:
    return exchange.rows_per_rank if TILING.shots == 1 else exchange.world * exchange.rows_per_rank


@gluon.jit
def _tile_coordinates(call: Call, tile: gl.tensor, TILING: gl.constexpr) -> gl.tuple:
    exchange = call.exchange
    blocks = gl.cdiv(_product_rows(exchange, TILING), TILING.block_m)
    turn, column = swizzle(tile, blocks, gl.cdiv(call.reduce.n, TILING.block_n), call.product.group_m)
    block = turn if TILING.shots == 1 else block_in_turn(exchange, turn, exchange.world, TILING.block_m)
    if TILING.shots == 2:
        # Its sums go from the top of a shard, so a block that spans two counts towards the second.
        block = (block + gl.where(exchange.rows_per_rank % TILING.block_m == 0, 0, blocks - 1)) % blocks
    return block * TILING.block_m, column * TILING.block_n


@gluon.jit
def load_tiles(
    call: Call, a: tma.tensor_descriptor, a_bands: tma.tensor_descriptor, weight: tma.tensor_descriptor,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    """The peers wait for tiles, so even the first is claimed."""
    exchange, product, zero = call.exchange, call.product, gl.to_tensor(0)
    events, reduces = record_event(call.trace, zero, COMPUTING), gl.to_tensor(False)
    if TILING.whole_ctas:
        reduces = read_entry(call.entry).communicates
    claims, pending = product.tiles + gl.num_programs(0) - product.comm_ctas, product.tiles
    if reduces == 0:
        pending = begin_claim(exchange, NEXT_TILE, claims)
    _init_barriers(call, TILING)
    cursor, turn, goes_on = (zero, zero), zero, gl.to_tensor(True)
    while goes_on:
        tile = from_first_lane(pending)
        row, column = _tile_coordinates(call, gl.minimum(tile, product.tiles - 1), TILING)
        goes_on = tile < product.tiles
        post(call.notices, turn, (gl.where(goes_on, row, -1), column))
        bands = bands_of(_product_rows(exchange, TILING) - row, TILING)
        for step in range(gl.where(goes_on, product.steps, 0)):
            load_weight(call.pipeline, cursor, weight, column, step, bands, TILING)
            load_rows(call.pipeline, cursor, a, a_bands, row, step, bands, TILING)
            cursor = next_stage(cursor, TILING)
        if goes_on:
            pending = begin_claim(exchange, NEXT_TILE, claims)
        turn += 1
    record_event(call.trace, events, gl.where(reduces, COPYING, SUMMING))
    arrive(call.loaded.index(0))


@gluon.jit
def wait_for_last_load(call: Call) -> None:
    """Polling an inbox's whole vectors would take the memory from the weight."""
    wait_for_barriers(call.ready)
    mbarrier.wait(call.loaded.index(0), 0)


@gluon.constexpr_function
def pushed_layout(width: int) -> gl.BlockedLayout:
    """Of a subtile. A warp keeps its 16 rows, and a lane has 16 bytes of some."""
    return gl.BlockedLayout([width // 16, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.jit
def _row_targets(call: Call, row: gl.tensor, column: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """Where each of a consumer's rows goes."""
    exchange = call.exchange
    layout: gl.constexpr = pushed_layout(WIDTH)
    rows = row + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, layout))
    owners = rows // exchange.rows_per_rank
    buffers = gl.load(peer_word(exchange, owners, PEER_DATA), owners < exchange.world, 0)
    landed = rows + (sender(exchange, owners) - owners) * exchange.rows_per_rank
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    return buffers + (landed.to(gl.int64) * call.reduce.n + column) * 2, owners < exchange.world, columns


@gluon.jit
def _push_to_inboxes(
    call: Call, turn: gl.tensor, subtiles: gl.tuple, places: gl.tensor, wanted: gl.tensor, columns_left: gl.tensor
) -> None:
    """The values are the signal, so they wait for an emulated link: until the signaller releases the notice."""
    width: gl.constexpr = subtiles[0].shape[1]
    arrive(call.pushed.index(turn % TILES_IN_FLIGHT))
    blocks: gl.tuple = ()
    for index in gl.static_range(len(subtiles)):
        bits = narrow_block(subtiles[index], call.reduce.out.dtype.element_ty, gl.to_tensor(1))
        blocks += (gl.convert_layout(bits, places.type.layout),)
    if call.link is not None:
        wait_for_readers(call.notices, turn)
    for index in gl.static_range(len(blocks)):
        store_block((places + index * width).to(gl.int64), blocks[index], wanted & (columns_left > index * width))


@gluon.jit
def push_tiles_to_owners(call: Call, CONSUMER: gl.constexpr, TILING: gl.constexpr) -> None:
    product, n, zero = call.product, call.reduce.n, gl.to_tensor(0)
    width: gl.constexpr = min(TILING.block_n, SUBTILE_COLUMNS)
    dtype: gl.constexpr = call.reduce.out.dtype.element_ty
    wait_for_barriers(call.ready)
    notice, cursor, turn = receive(call.notices, zero), (zero, zero), zero
    while notice[0] >= 0:
        row, column = notice[0] + CONSUMER * CONSUMER_ROWS, notice[1]
        targets, real, columns = _row_targets(call, row, column, width)
        subtiles, cursor = multiply_tile(call.pipeline, cursor, product.steps, CONSUMER, TILING)
        if product.scales is not None:
            rows = gl.minimum(row + rows_of(subtiles[0]), call.exchange.world * call.exchange.rows_per_rank - 1)
            by_row = gl.load(product.scales.a + rows * product.scales.a_stride)
            subtiles = scaled(subtiles, by_row, product.scales, column, n)
        places = gl.multiple_of(targets.to(gl.pointer_type(dtype)), 16)[:, None] + columns[None, :]
        wanted = (real & read_entry(call.entry).may_push)[:, None]
        if TILING.inbox:
            _push_to_inboxes(call, turn, subtiles, places, wanted, (n - column - columns)[None, :])
        else:
            for index in gl.static_range(len(subtiles)):
                inside = wanted & (columns < (n - column - index * width) // 8 * 8)[None, :]
                gl.store(
                    places + index * width, gl.convert_layout(subtiles[index].to(dtype), places.type.layout), inside
                )
            arrive(call.pushed.index(turn % TILES_IN_FLIGHT))
        turn += 1
        notice = receive(call.notices, turn)


@gluon.jit
def _signal_cells(
    call: Call, epoch: gl.tensor, tile: gl.tuple, owner: gl.tensor, flags: gl.tensor, healthy: gl.tensor,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    shard = 0 if TILING.shots == 1 else owner
    exchange, own_row = call.exchange, shard * call.exchange.rows_per_rank
    for level in gl.static_range(TILING.block_m // CELL_ROWS):
        row = tile[0] + level * CELL_ROWS
        overlaps = (owner < exchange.world) & (row + CELL_ROWS > own_row) & (row < own_row + exchange.rows_per_rank)
        flag = flags + 4 * cell_flag(exchange, sender(exchange, owner), shard, row, tile[1], call.reduce.n)
        for across in gl.static_range(TILING.block_n // CELL_COLUMNS):
            wanted = overlaps & healthy
            if TILING.shots == 2:
                # Peers may begin the next call in this buffer now, so no flag must land that nobody has waited for.
                wanted &= tile[1] + across * CELL_COLUMNS < call.reduce.n
            store_word(flag + 4 * across, epoch, wanted)


@gluon.jit
def enter(call: Call, TILING: gl.constexpr) -> Entry:
    """The last tickets reduce: producers run before anything waits for them."""
    begun, comm_ctas = begin_entry(call.exchange, call.abort_flag), call.product.comm_ctas
    first_comm = gl.num_programs(0) - comm_ctas
    entry = finish_entry(
        call.exchange, call.abort_flag, begun, first_comm, comm_ctas, call.entry, TILING.shots == 2
    )
    wait_for_barriers(call.ready)
    return entry


@gluon.jit
def signal_tiles(call: Call, entry: Entry, TILING: gl.constexpr) -> None:
    """Releases each tile to its owners, a lane for each, so that no consumer waits for a fence or the link.

    For an inbox it only serves the emulated link.
    """
    exchange, turn = call.exchange, gl.to_tensor(0)
    epoch, _, may_push = entry
    own_row, m = exchange.rank * exchange.rows_per_rank, _product_rows(exchange, TILING)
    tile = peek(call.notices, turn)
    while tile[0] >= 0:
        owner, end_row = tile[0] // exchange.rows_per_rank + lane(), gl.minimum(tile[0] + TILING.block_m, m)
        flags = gl.load(peer_word(exchange, owner, PEER_FLAGS), owner < exchange.world, 0)
        if TILING.shots == 1:
            sent_rows = (end_row - tile[0]) * (exchange.world - 1)
        else:
            own_rows = gl.minimum(end_row, own_row + exchange.rows_per_rank) - gl.maximum(tile[0], own_row)
            sent_rows = end_row - tile[0] - gl.maximum(0, own_rows)
        size_bytes = sent_rows * gl.minimum(TILING.block_n, call.reduce.n - tile[1]) * 2
        mbarrier.wait(call.pushed.index(turn % TILES_IN_FLIGHT), turn // TILES_IN_FLIGHT & 1)
        booking = book_link(exchange, call.link, size_bytes)
        if TILING.inbox:
            wait_for_link(call.link, booking, call.abort_flag, owner)
        else:
            fence_release()
            healthy = wait_for_link(call.link, booking, call.abort_flag, owner) & may_push
            _signal_cells(call, epoch, tile, owner, flags, healthy, TILING)
            if exchange.world > 32:
                flags = gl.load(peer_word(exchange, owner + 32, PEER_FLAGS), owner + 32 < exchange.world, 0)
                _signal_cells(call, epoch, tile, owner + 32, flags, healthy, TILING)
        release(call.notices, turn)
        turn += 1
        tile = peek(call.notices, turn)


@gluon.jit
def _signaller(call: Call, TILING: gl.constexpr) -> None:
    signal_tiles(call, enter(call, TILING), TILING)


@gluon.jit
def _reducer(call: Call, joins: gl.tensor, TILING: gl.constexpr) -> None:
    """Every warp of a CTA that communicates reduces, and so do those that `join`."""
    if TILING.whole_ctas:
        joins |= read_entry(call.entry).communicates
    if joins:
        if TILING.inbox:
            wait_for_last_load(call)
        reduce_strips(call.exchange, call.abort_flag, call.reduce, call.entry, TILING)
    record_end(call.trace)


@gluon.jit
def _spare_warps(call: Call, TILING: gl.constexpr) -> None:
    _reducer(call, gl.to_tensor(not TILING.whole_ctas), TILING)


@gluon.jit
def _consumer(call: Call, CONSUMER: gl.constexpr, TILING: gl.constexpr) -> None:
    if TILING.block_m > CONSUMER * CONSUMER_ROWS:
        push_tiles_to_owners(call, CONSUMER, TILING)
    _reducer(call, call.product.rejoin != 0, TILING)


@gluon.jit
def gemm_reduce_scatter_kernel(
    exchange: Exchange, abort_flag: AbortFlag, link: EmulatedLink | None, product: Product, reduce: Reduce,
    trace: Trace | None, a: tma.tensor_descriptor, a_bands: tma.tensor_descriptor, weight: tma.tensor_descriptor,
    TILING: gl.constexpr,
) -> None:  # fmt: skip
    call = Call(
        exchange, abort_flag, link, product, reduce, trace, make_channel(1, 1), make_barriers(1, 1),
        allocate_channel(TILES_IN_FLIGHT), allocate_barriers(TILES_IN_FLIGHT), allocate_pipeline(a, weight, TILING),
        allocate_barriers(1),
    )  # fmt: skip
    gl.warp_specialize(
        [
            (_consumer, (call, 0, TILING)),
            (_consumer, (call, 1, TILING)),
            (_spare_warps, (call, TILING)),
            (load_tiles, (call, a, a_bands, weight, TILING)),
            (_signaller, (call, TILING)),
        ],
        [4, 2, 1, 1],
        [TILING.consumer_registers, TILING.spare_registers, TILING.spare_registers, TILING.spare_registers],
    )
