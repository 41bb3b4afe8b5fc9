"""The communication role: stage this rank's shard, then pull the peers' shards."""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.instructions import device_function, loop_bound
from agg.kernels.pacing import Pace, book_link, wait_for_link
from agg.kernels.protocol import (
    NEXT_CHUNK,
    Call,
    claim,
    release_rows,
    release_staged,
    wait_for_readers,
    wait_for_shard,
)


class Route(NamedTuple):
    """Where rows come from and go to, as int32 words whatever their dtype."""

    shard: tl.tensor
    gathered: tl.tensor
    sources: tl.tensor  # per rank, the address of its gathered buffer
    row_vectors: tl.tensor  # 16-byte units in a row
    chunk_rows: tl.tensor  # at most one row block


@device_function
def copy_rows(
    source: tl.tensor,
    route: Route,
    first_row: tl.tensor,
    rows: tl.tensor,
    STEP_WORDS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Copy rows into the gathered buffer from the same place in the buffer at address `source`."""
    first_word = first_row.to(tl.int64) * route.row_vectors * 4
    words = rows * route.row_vectors * 4
    reads = tl.multiple_of(source.to(tl.pointer_type(tl.int32)), 16) + first_word
    writes = route.gathered + first_word
    for start in tl.range(0, loop_bound(words), STEP_WORDS, num_stages=STAGES):
        offsets = start + tl.arange(0, STEP_WORDS)
        inside = offsets < words
        tl.store(writes + offsets, tl.load(reads + offsets, mask=inside, cache_modifier=".cg"), mask=inside)


@device_function
def copy_chunks(
    call: Call,
    route: Route,
    pace: Pace,
    BLOCK_M: tl.constexpr,
    STEP_WORDS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Step 0 stages the own shard. Step s pulls from rank + s, so no peer serves two ranks at once."""
    chunks_per_shard = tl.cdiv(call.rows_per_rank, route.chunk_rows)
    source = route.shard.to(tl.int64) - (call.rank * call.rows_per_rank).to(tl.int64) * route.row_vectors * 16
    source_rank = call.rank
    healthy = wait_for_readers(call)
    chunk = claim(call, NEXT_CHUNK)
    while healthy & (chunk < call.world * chunks_per_shard):
        owner = (call.rank + chunk // chunks_per_shard) % call.world
        row_in_shard = chunk % chunks_per_shard * route.chunk_rows
        rows = tl.minimum(route.chunk_rows, call.rows_per_rank - row_in_shard)
        first_row = owner * call.rows_per_rank + row_in_shard
        if owner != source_rank:
            source = tl.load(route.sources + owner)
            source_rank = owner
            healthy = wait_for_shard(call, owner, first_row // BLOCK_M)
        if healthy:
            paced = (owner != call.rank) & (pace.ns_per_row > 0)
            arrival_ns = tl.full((), 0, tl.int64)
            if paced:
                arrival_ns = book_link(pace, rows)
            copy_rows(source, route, first_row, rows, STEP_WORDS, STAGES)
            if paced:
                healthy = wait_for_link(arrival_ns, call.alarm, owner, first_row // BLOCK_M)
        if healthy:
            if owner == call.rank:
                release_staged(call, rows)
            release_rows(call, first_row, rows, BLOCK_M)
            chunk = claim(call, NEXT_CHUNK)
