"""The arithmetic of the push protocol: epochs, and where a push and its flag go. Every back end uses this."""

from typing import NamedTuple

import triton.language as tl

from agg.config import exchange_layout as layout
from agg.kernels.protocol.instructions import cdiv, device_function

PIECE_ROWS, PIECE_VECTORS = tl.constexpr(layout.PIECE_ROWS), tl.constexpr(layout.PIECE_BYTES // 16)
CELL_ROWS, CELL_COLUMNS = tl.constexpr(layout.CELL_ROWS), tl.constexpr(layout.CELL_COLUMNS)
FLAG_WINDOW = tl.constexpr(layout.FLAG_WINDOW)
PEER_DATA, PEER_FLAGS, PEER_STARTED, _PEER_WORDS = (tl.constexpr(word.value) for word in layout.Peer)
TICKETS, EPOCH, EPOCH_BEFORE, NEXT_CHUNK, NEXT_TILE, LINK_CLOCK, ROLES, PARTS_STORED = (
    tl.constexpr(word.value) for word in layout.State
)
COMPUTE_ROLE, INTRA_ROLE, INTER_ROLE = (tl.constexpr(role.value) for role in layout.Role)


class Exchange(NamedTuple):
    """One call's view of the ranks, through one of the two buffers."""

    state: tl.tensor
    buffer: tl.tensor  # 0 or 1
    data: tl.tensor  # this rank's buffer, as int32
    flags: tl.tensor
    started: tl.tensor
    peers: tl.tensor
    rank: tl.tensor
    world: tl.tensor
    rows_per_rank: tl.tensor
    # Where the peers are emulated, their rows of A. A push to a peer then lands here, as that peer's push.
    emulated: tl.tensor | None


@device_function
def next_epoch(exchange: Exchange, latest: tl.tensor) -> tl.tensor:
    """An epoch's parity is its buffer, so a call that takes the same buffer again skips a number.

    None is 0, which a flag holds until it is first set.
    """
    epoch = latest + 1 + ((latest + 1 + exchange.buffer) & 1)
    return tl.where(epoch == 0, 2, epoch)


@device_function
def frees_buffer(started: tl.tensor, epoch: tl.tensor) -> tl.tensor:
    """A peer that has begun epoch − 1 or later is done with epoch − 2, the last that can have used this buffer.

    Comparing the difference with zero stays right when the count wraps.
    """
    return started - epoch + 1 >= 0


@device_function
def sender(exchange: Exchange, peer: tl.tensor) -> tl.tensor:
    """The rank in whose name a push to `peer` is made."""
    if exchange.emulated is None:
        peer = peer * 0 + exchange.rank
    return peer


@device_function
def peer_word(exchange: Exchange, peer: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    return exchange.peers + peer * _PEER_WORDS + WORD


@device_function
def piece_of(exchange: Exchange, row: tl.tensor) -> tl.tensor:
    """The number of the row of pieces that holds this row of A. Each shard starts a new one."""
    rows = exchange.rows_per_rank
    return row // rows * cdiv(rows, PIECE_ROWS) + row % rows // PIECE_ROWS


@device_function
def piece_flag(piece: tl.tensor, segment: tl.tensor, row_vectors: tl.tensor) -> tl.tensor:
    """A segment is a column of pieces."""
    return piece * cdiv(row_vectors, PIECE_VECTORS * FLAG_WINDOW) * FLAG_WINDOW + segment


@device_function
def cell_flag(
    exchange: Exchange, source: tl.tensor, owner: tl.tensor, row: tl.tensor, column: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """Among `owner`'s flags, that of the cell of `source`'s product with this row and column."""
    level = row // CELL_ROWS - owner * exchange.rows_per_rank // CELL_ROWS
    return (level * exchange.world + source) * cdiv(n, CELL_COLUMNS * FLAG_WINDOW) * FLAG_WINDOW + (
        column // CELL_COLUMNS
    )


@device_function
def block_in_turn(exchange: Exchange, turn: tl.tensor, ranks: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The row block that is `turn`th, when the `ranks` after this one each give a block in rotation.

    A block counts towards the shard that it starts in. Those that only some shards have come last.
    """
    levels, rest = exchange.rows_per_rank // BLOCK_M, exchange.rows_per_rank % BLOCK_M
    if turn < levels * ranks:
        owner, level = (exchange.rank + 1 + turn % ranks) % exchange.world, turn // ranks
    else:
        owner, level = (turn - levels * ranks) * BLOCK_M // rest, levels
    return cdiv(owner * exchange.rows_per_rank, BLOCK_M) + level
