"""What a dispatch works out from the routing, and where that lies.

A *slot* is a token's row in a buffer: its rank · rows_per_rank + its index there. A *row* is one choice of one
token, at the rank of the expert that it chose.
"""

from typing import NamedTuple

import triton.language as tl

from agg.config import experts
from agg.kernels.protocol.exchange import Exchange
from agg.kernels.protocol.instructions import device_function

PANEL_COLUMNS = tl.constexpr(experts.PANEL_COLUMNS)
_BITS, _MASK = tl.constexpr(experts.CHOICE_BITS), tl.constexpr(experts.MAX_TOP_K - 1)
# In place of the ranks that a token reaches. No token has choices enough to set every bit.
SPOILED = tl.constexpr(-1)


class Tokens(NamedTuple):
    """One rank's, or those of all emulated ranks one after another."""

    x: tl.tensor
    expert_ids: tl.tensor
    expert_weights: tl.tensor
    per_rank: tl.tensor


class Tables(NamedTuple):
    """In this rank's own memory, where they last until its next dispatch."""

    counters: tl.tensor
    counter_words: tl.tensor
    experts: tl.tensor  # how many each rank holds
    hidden_vectors: tl.tensor  # a token's 16-byte vectors, which tells the compiler its alignment
    offsets: tl.tensor  # per own expert its first row, and then the count of all
    entries: tl.tensor  # int64, per row
    repeated: tl.tensor  # their count, and then the code of each token that has several rows here
    to_send: tl.tensor  # per peer a count, and then for each its tokens, by the first expert that they chose there
    reached: tl.tensor  # int64, per own token: a bit for each rank that it goes to


class Mailbox(NamedTuple):
    """Symmetric, and one for each buffer. In int64 words: a flag per source, then the headers, then the entries."""

    own: tl.tensor
    peers: tl.tensor  # per rank, the address of its own


@device_function
def header_word(exchange: Exchange, tables: Tables, source: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """A header says which of a source's entries are for an expert: the first << 32 | their count."""
    return exchange.world + source * tables.experts + expert


@device_function
def first_entry_word(exchange: Exchange, tables: Tables, source: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    return exchange.world * (1 + tables.experts) + source * exchange.rows_per_rank * TOP_K


@device_function
def first_to_send(exchange: Exchange, tables: Tables, peer: tl.tensor) -> tl.tensor:
    return tables.to_send + exchange.world + peer * exchange.rows_per_rank


@device_function
def make_entry(slot: tl.tensor, rows: tl.tensor, place: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """The router's weight, and under it a code: the token has `rows` on this rank, and this one is at `place`."""
    code = (slot << _BITS | (rows - 1) & _MASK) << _BITS | place & _MASK
    return weight.to(tl.int32, bitcast=True).to(tl.int64) << 32 | code.to(tl.int64)


@device_function
def load_codes(tables: Tables, rows: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(tables.entries + rows, mask=mask, other=0, cache_modifier=".cg").to(tl.int32)


@device_function
def weight_of(entry: tl.tensor) -> tl.tensor:
    return (entry >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@device_function
def slot_of(code: tl.tensor) -> tl.tensor:
    return code >> 2 * _BITS


@device_function
def rows_of(code: tl.tensor) -> tl.tensor:
    return (code >> _BITS & _MASK) + 1


@device_function
def place_of(code: tl.tensor) -> tl.tensor:
    return code & _MASK


@device_function
def token_address(tables: Tables, first: tl.tensor, index: tl.tensor) -> tl.tensor:
    """In a matrix of tokens that starts at `first`, a pointer or an address."""
    return first.to(tl.int64) + index.to(tl.int64) * tables.hidden_vectors * 16


@device_function
def slot_address(exchange: Exchange, tables: Tables, x: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """This rank's own tokens are read where they lie, in `x`."""
    own = slots - exchange.rank * exchange.rows_per_rank
    in_place = (own >= 0) & (own < exchange.rows_per_rank)
    return tl.where(in_place, token_address(tables, x, own), token_address(tables, exchange.data, slots))
