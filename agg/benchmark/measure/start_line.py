"""The kernel that runs just before each timed call."""

import triton
import triton.language as tl

from agg.kernels.protocol.network import Place, meet_counterparts, node_size
from agg.kernels.protocol.signals import (
    FOR_HOST,
    FOR_START,
    AbortFlag,
    SignalPad,
    make_abort_flag,
    post_to_all,
    wait_for_all,
    wait_until,
)


@triton.jit(do_not_specialize=["timeout_ms", "rank", "world", "sample"])
def start_line_kernel(
    inbox: tl.tensor, outbox: tl.tensor,
    raised: tl.tensor, report: tl.tensor, timeout_ms: tl.tensor,
    rank: tl.tensor, world: tl.tensor, network: tl.tensor | None, queued: tl.tensor, sample: tl.tensor,
    NVSHMEM: tl.constexpr,
) -> None:  # fmt: skip
    """Hold the stream until the host has queued all of `sample`, and then until every rank is here."""
    abort_flag = make_abort_flag(raised, report, timeout_ms)
    if wait_until(queued, sample, abort_flag, FOR_HOST, "sys", 1):
        signal_pad = SignalPad(inbox, outbox, node_size(network, world))
        if network is not None:
            meet_counterparts(Place(network, rank, world, signal_pad.world), sample, abort_flag, NVSHMEM)
            # A neighbour may itself be waiting for the rank that is late, and should be the one to name it.
            abort_flag = AbortFlag(raised, report, 2 * abort_flag.timeout_ns)
        post_to_all(signal_pad, 0, sample)
        wait_for_all(signal_pad, 0, sample, abort_flag, FOR_START)
