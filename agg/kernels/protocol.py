"""The life of one call: tickets, claims, and each ordering step with the hazard it prevents."""

from typing import NamedTuple

import triton.language as tl

from agg.kernels.flags import (
    FOR_READERS,
    FOR_ROWS,
    FOR_SHARD,
    MAILBOX_ROW,
    Alarm,
    Mailbox,
    is_raised,
    post_to_all,
    wait_for_all,
    wait_until,
)
from agg.kernels.instructions import device_function, fence_proxy_async, loop_bound

# Mailbox topics. Each flag holds the epoch of the latest call for which it is true.
SHARD_READY = tl.constexpr(0)
CALL_DONE = tl.constexpr(1)

# The int32 state of one rank. These outlive a call:
EPOCH = tl.constexpr(0)
LAUNCHED = tl.constexpr(1)  # per role
# From here on, the last CTA of a call clears it. Busy counters have a cache line each.
TICKETS = tl.constexpr(32)
ROLE_COUNTS = tl.constexpr(64)  # per role
NEXT_CHUNK = tl.constexpr(96)
NEXT_TILE = tl.constexpr(128)
ROWS_STAGED = tl.constexpr(160)
CTAS_LEFT = tl.constexpr(192)
ROWS_ARRIVED = tl.constexpr(224)  # per row block

COMM_ROLE = tl.constexpr(0)
COMPUTE_ROLE = tl.constexpr(1)
ROLES = tl.constexpr(2)


class Call(NamedTuple):
    """What every role knows about the call that it serves."""

    state: tl.tensor
    mailbox: Mailbox
    alarm: Alarm
    epoch: tl.tensor
    rank: tl.tensor
    world: tl.tensor
    rows_per_rank: tl.tensor


@device_function
def enter(state: tl.tensor, mailbox: Mailbox, alarm: Alarm, rank: tl.tensor, rows_per_rank: tl.tensor) -> Call:
    return Call(state, mailbox, alarm, tl.load(state + EPOCH) + 1, rank, mailbox.world, rows_per_rank)


@device_function
def claim(call: Call, counter: tl.constexpr) -> tl.tensor:
    """The next ticket, chunk or tile. Only a running CTA holds work, so none waits on an absent one."""
    return tl.atomic_add(call.state + counter, 1, sem="relaxed")


@device_function
def count_role(call: Call, role: tl.constexpr) -> None:
    tl.atomic_add(call.state + ROLE_COUNTS + role, 1, sem="relaxed")


@device_function
def wait_for_readers(call: Call) -> tl.tensor:
    """A slow peer may still be pulling the previous call's shard from the buffer about to be written."""
    return wait_for_all(call.mailbox, CALL_DONE, call.epoch - 1, call.alarm, FOR_READERS)


@device_function
def wait_for_shard(call: Call, peer: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Until the peer has staged this call's shard, its buffer holds the previous one."""
    flag = call.mailbox.inbox + SHARD_READY * MAILBOX_ROW + peer
    return wait_until(flag, call.epoch, call.alarm, FOR_SHARD, peer, block, "sys")


@device_function
def release_rows(call: Call, first_row: tl.tensor, rows: tl.tensor, BLOCK_M: tl.constexpr) -> None:
    """Count copied rows, which span two row blocks at most. The barrier puts every warp's stores first."""
    block = first_row // BLOCK_M
    in_first = tl.minimum(rows, (block + 1) * BLOCK_M - first_row)
    tl.debug_barrier()
    tl.atomic_add(call.state + ROWS_ARRIVED + block, in_first, sem="release", scope="gpu")
    if in_first < rows:
        tl.atomic_add(call.state + ROWS_ARRIVED + block + 1, rows - in_first, sem="release", scope="gpu")


@device_function
def release_staged(call: Call, rows: tl.tensor) -> None:
    """The CTA that completes the shard acquires the others' stores and passes them on to the peers."""
    tl.debug_barrier()
    staged = tl.atomic_add(call.state + ROWS_STAGED, rows, sem="acq_rel", scope="gpu") + rows
    if staged == call.rows_per_rank:
        post_to_all(call.mailbox, SHARD_READY, call.epoch)


@device_function
def acquire_rows(
    call: Call, block: tl.tensor, rows: tl.tensor, BLOCK_M: tl.constexpr, TMA: tl.constexpr
) -> tl.tensor:
    """Wait for a row block. TMA reads through another proxy, which an acquire alone does not order."""
    owner = block * BLOCK_M // call.rows_per_rank
    # Outlasts the copy's waits on peers, whose report names the rank that is really late.
    arrived = wait_until(call.state + ROWS_ARRIVED + block, rows, call.alarm, FOR_ROWS, owner, block, "gpu", 4)
    if TMA:
        fence_proxy_async()
    return arrived


@device_function
def leave(call: Call, BLOCK_M: tl.constexpr) -> None:
    """The last CTA out readies the state for the next call, and frees the peers to overwrite their shards."""
    tl.debug_barrier()
    if tl.atomic_add(call.state + CTAS_LEFT, 1, sem="acq_rel", scope="gpu") == tl.num_programs(0) - 1:
        if is_raised(call.alarm) == 0:
            post_to_all(call.mailbox, CALL_DONE, call.epoch)
            tl.store(call.state + EPOCH, call.epoch)
        roles = tl.arange(0, ROLES)
        tl.store(call.state + LAUNCHED + roles, tl.load(call.state + ROLE_COUNTS + roles, volatile=True))
        tl.debug_barrier()
        end = tl.cdiv(call.world * call.rows_per_rank, BLOCK_M) + ROWS_ARRIVED
        for start in range(TICKETS, loop_bound(end), 512):
            slots = start + tl.arange(0, 512)
            tl.store(call.state + slots, 0, mask=slots < end)
