"""Values that are their own flags. There is no fence to wait for, and no second read after a poll."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from agg.kernels.protocol.exchange import Exchange
from agg.kernels.protocol.signals import FOR_PARTIAL, AbortFlag
from agg.kernels.sm90.instructions import now_ns, warp_min
from agg.kernels.sm90.signals import keep_waiting
from agg.kernels.sm90.vectors import (
    MINUS_ZEROS,
    add_vectors,
    filled,
    in_sources,
    load_vectors,
    source_count,
    store_vector,
)


@gluon.jit
def first_missing(vectors: gl.tuple, SOURCES: gl.constexpr) -> gl.tensor:
    """An inbox's word is 0 until it has come. SOURCES if none is."""
    late = gl.to_tensor(SOURCES)
    for index in gl.static_range(len(vectors)):
        words = vectors[index]
        missing = (words[0] == 0) | (words[1] == 0) | (words[2] == 0) | (words[3] == 0)
        late = gl.where(missing, gl.minimum(late, index % SOURCES), late)
    return warp_min(late)


@gluon.jit
def take_vectors(
    abort_flag: AbortFlag, inbox: gl.tensor, healthy: gl.tensor, places: gl.tuple, first: gl.tensor, row: gl.tensor,
    SOURCES: gl.constexpr, CAUSE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The vectors, and `healthy`. In an inbox it waits for them, and leaves zeros for the next call there.

    The places are of SOURCES ranks in turn, from the `first` on.
    """
    since_ns, late, vectors = now_ns(), gl.to_tensor(0), (filled(0),) * len(places)
    while healthy & (late < SOURCES):
        vectors, late = load_vectors(places, MINUS_ZEROS ^ -inbox), gl.to_tensor(SOURCES)
        if inbox != 0:
            late = first_missing(vectors, SOURCES)
        if late < SOURCES:
            healthy = keep_waiting(abort_flag, since_ns, CAUSE, first + late, row)
    taken: gl.tuple = ()
    for index in gl.static_range(len(places)):
        store_vector(places[index][0], filled(0), places[index][1] & (inbox != 0))
        words = vectors[index]
        taken += ((words[0] ^ -inbox, words[1] ^ -inbox, words[2] ^ -inbox, words[3] ^ -inbox),)
    return taken, healthy


@gluon.jit
def take_and_add(
    exchange: Exchange, abort_flag: AbortFlag, inbox: gl.tensor, healthy: gl.tensor, sums: gl.tuple,
    places: gl.tuple, row: gl.tensor, n: gl.tensor, DTYPE: gl.constexpr, TILING: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The `sums` with every rank's partial sums at these places of its slot, in rank order, and `healthy`."""
    slot_bytes = exchange.rows_per_rank.to(gl.int64) * n * 2
    for first in range(0, source_count(exchange.world, TILING), TILING.sources):
        parts = in_sources(places, exchange.data, first, exchange.world, slot_bytes, TILING.sources)
        vectors, healthy = take_vectors(abort_flag, inbox, healthy, parts, first, row, TILING.sources, FOR_PARTIAL)
        sums = add_vectors(sums, vectors, DTYPE)
    return sums, healthy
