"""Copying a block of rows and columns, with many loads in flight.

From sm_90 on that uses the bulk copy engine. Triton reaches it only through descriptors, and waits for each store
before the next load. Here each warp has a buffer and a barrier of its own, so loads always overlap stores.
"""

import triton.language as tl

from agg.config import chunks
from agg.kernels.protocol.instructions import cdiv, device_function, loop_bound

# Shared memory below this is left to Triton, and to one 8-byte barrier per warp at its end.
_RESERVED_BYTES = tl.constexpr(1024)
_MOST_PIECE_BYTES = tl.constexpr(4096)

# $1 source, $2 target, $3 pitch, $4 rows, $5 width, $6 bytes per piece, $7 pieces per row,
# $8 bytes for buffers, $9 bytes reserved before them.
# A lane moves one piece of one row at a time. `global_smem` is internal to Triton: see `can_borrow`.
_PTX = tl.constexpr("""{
    .reg .pred done, busy, landed;
    .reg .b32 lane, warp, warps, lanes, stride, first, piece, buffer, barrier, phase, row, column, size;
    .reg .b64 offset, wide, address;
    mov.u32 lane, %laneid;
    mov.u32 warp, %tid.x;      shr.u32 warp, warp, 5;
    mov.u32 warps, %ntid.x;    shr.u32 warps, warps, 5;
    div.u32 lanes, $8, warps;  div.u32 lanes, lanes, $6;  min.u32 lanes, lanes, 32;
    mul.lo.u32 first, warp, lanes;
    mul.lo.u32 stride, warps, lanes;
    mov.u32 buffer, global_smem;
    add.u32 buffer, buffer, $9;
    mad.lo.s32 barrier, warp, -8, buffer;  sub.u32 barrier, barrier, 8;
    add.u32 piece, first, lane;
    mad.lo.u32 buffer, piece, $6, buffer;
    setp.eq.u32 busy, lane, 0;
    @busy mbarrier.init.shared::cta.b64 [barrier], 32;
    fence.proxy.async.shared::cta;
    fence.proxy.async.global;
    bar.warp.sync -1;
    mov.u32 phase, 0;
NEXT:
    div.u32 row, first, $7;
    setp.ge.u32 done, row, $4;
    @done bra END;
    add.u32 piece, first, lane;
    div.u32 row, piece, $7;
    rem.u32 column, piece, $7;  mul.lo.u32 column, column, $6;
    setp.lt.u32 busy, lane, lanes;  setp.lt.and.u32 busy, row, $4, busy;
    sub.u32 size, $5, column;  min.u32 size, size, $6;  selp.u32 size, size, 0, busy;
    cvt.u64.u32 offset, column;  cvt.u64.u32 wide, row;  mad.lo.u64 offset, wide, $3, offset;
    cp.async.bulk.wait_group.read 0;
    mbarrier.arrive.expect_tx.shared::cta.b64 _, [barrier], size;
    add.u64 address, $1, offset;
    @busy cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [buffer], [address], size, [barrier];
    bar.warp.sync -1;
LOADING:
    mbarrier.try_wait.parity.shared::cta.b64 landed, [barrier], phase;
    @!landed bra LOADING;
    add.u64 address, $2, offset;
    @busy cp.async.bulk.global.shared::cta.bulk_group [address], [buffer], size;
    cp.async.bulk.commit_group;
    xor.b32 phase, phase, 1;
    add.u32 first, first, stride;
    bra NEXT;
END:
    cp.async.bulk.wait_group 0;
    fence.proxy.async.global;
    bar.warp.sync -1;
    setp.eq.u32 busy, lane, 0;
    @busy mbarrier.inval.shared::cta.b64 [barrier];
    mov.b32 $0, 0;
}""")


@device_function
def bulk_copy(
    source: tl.tensor,
    target: tl.tensor,
    pitch: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    SHARED_BYTES: tl.constexpr,
) -> None:
    """Copy `rows` runs of `width` bytes that lie `pitch` apart. Returns when they are written, not only read.

    The kernel must have SHARED_BYTES of shared memory, and hold nothing in it meanwhile.
    """
    piece = cdiv(width, cdiv(width, _MOST_PIECE_BYTES) * 128) * 128
    buffers, reserved = tl.cast(SHARED_BYTES - _RESERVED_BYTES, tl.int32), tl.cast(_RESERVED_BYTES, tl.int32)
    operands = source, target, pitch, rows, width, piece, cdiv(width, piece), buffers, reserved
    tl.debug_barrier()
    tl.inline_asm_elementwise(_PTX, "=r,l,l,l,r,r,r,r,r,r", operands, tl.int32, False, 1)
    tl.debug_barrier()


# The portable copy moves this many rows, and bytes of each, at a time.
STEP_ROWS = tl.constexpr(chunks.STEP_ROWS)
STEP_BYTES = tl.constexpr(chunks.STEP_BYTES)
# Narrower runs cost the bulk engine more in instructions than it saves.
_FEWEST_BULK_VECTORS = tl.constexpr(32)


@device_function
def copy_elements(
    reads: tl.tensor,
    writes: tl.tensor,
    pitch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    STEP_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`reads` and `writes` point to the first STEP_ROWS rows; any further ones follow `pitch` elements apart."""
    column_steps = cdiv(columns, STEP_COLUMNS)
    for step in tl.range(0, loop_bound(cdiv(rows, STEP_ROWS) * column_steps), num_stages=STAGES):
        row = step // column_steps * STEP_ROWS
        across = step % column_steps * STEP_COLUMNS + tl.arange(0, STEP_COLUMNS)
        inside = (row + tl.arange(0, STEP_ROWS) < rows)[:, None] & (across < columns)[None, :]
        offsets = (row * pitch + across)[None, :]
        values = tl.load(reads[:, None] + offsets, mask=inside, cache_modifier=".cg")
        tl.store(writes[:, None] + offsets, values, mask=inside)


@device_function
def copy_block(
    source: tl.tensor,
    target: tl.tensor,
    row_vectors: tl.tensor,
    rows: tl.tensor,
    vectors: tl.tensor,
    CONST: tl.constexpr,
) -> None:
    """Copy `rows` by `vectors` between two addresses. A vector is 16 bytes, and a row `row_vectors` long."""
    pitch = row_vectors.to(tl.int64)
    portable = tl.full((), True, tl.int1)
    if CONST.bulk_copy:
        portable = vectors < _FEWEST_BULK_VECTORS
        if not portable:
            # Borrows the portable copy's buffers.
            bulk_copy(
                source, target, pitch * 16, rows, vectors * 16, (CONST.copy_stages - 1) * STEP_ROWS * STEP_BYTES
            )
    if portable:
        starts = tl.arange(0, STEP_ROWS) * pitch * 4
        reads = tl.multiple_of(source.to(tl.pointer_type(tl.int32)), 16) + starts
        writes = tl.multiple_of(target.to(tl.pointer_type(tl.int32)), 16) + starts
        copy_elements(reads, writes, pitch * 4, rows, vectors * 4, STEP_BYTES // 4, CONST.copy_stages)
