"""The ordering steps of GEMM + reduce-scatter, each with the hazard that it prevents."""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.protocol.call import Call
from agg.kernels.protocol.instructions import (
    LANES,
    device_function,
    finish_stores,
    load_acquire,
    lowest,
    now_ns,
    store_release_sys,
)
from agg.kernels.protocol.signals import FOR_PARTIAL, keep_waiting


class TileFlags(NamedTuple):
    """Per cell, one flag for each rank: the epoch of the latest call for which its partial sum is stored."""

    local: tl.tensor
    peers: tl.tensor  # per rank, the address of this rank's first flag there


@device_function
def flag_address(call: Call, flags: TileFlags, tile: tl.tensor) -> tl.tensor:
    """Of this rank's flag for a tile, at the tile's owner."""
    return tl.load(flags.peers + tile % call.world) + (tile - tile % call.world).to(tl.int64) * 4


@device_function
def release_tile(call: Call, flag: tl.tensor, TMA: tl.constexpr) -> None:
    """Tell a tile's owner. A TMA store counts as done once its source is read, so this waits for the writes."""
    lanes = tl.arange(0, LANES)
    if TMA:
        finish_stores()
    tl.debug_barrier()
    store_release_sys(flag + lanes, call.epoch, lanes == 0)


@device_function
def _first_missing(call: Call, flags: TileFlags, cell: tl.tensor) -> tl.tensor:
    """Only this very epoch counts: the flag of a cell that the latest shapes lacked may be of any age."""
    ranks = tl.arange(0, LANES)
    posted = load_acquire(flags.local + cell * call.world + ranks, ranks < call.world, "sys")
    return lowest(tl.where((ranks < call.world) & (posted != call.epoch), ranks, call.world))


@device_function
def acquire_tile(call: Call, flags: TileFlags, cell: tl.tensor) -> tl.tensor:
    """Until a rank has released a cell, its buffer holds an earlier call's sums. False if the abort came first."""
    since_ns = now_ns()
    healthy = tl.full((), True, tl.int1)
    late = _first_missing(call, flags, cell)
    while healthy & (late < call.world):
        # Twice as long as a wait for readers, which holds up this rank's own tiles.
        healthy = keep_waiting(
            call.abort_flag, since_ns, FOR_PARTIAL, late, cell, tl.where(late == call.rank, 2, 1)
        )
        late = _first_missing(call, flags, cell)
    return healthy
