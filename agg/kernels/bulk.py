"""Copying rows through shared memory with the bulk copy engine of sm_90 and later.

Triton reaches that engine only through descriptors, and waits for each store before the next load. Here each
warp has a buffer and a barrier of its own, so some warps' loads always overlap the others' stores.
"""

import triton.language as tl

from agg.kernels.instructions import cdiv, device_function

# Shared memory below this is left to Triton, and to one 8-byte barrier per warp at its end.
_RESERVED_BYTES = tl.constexpr(1024)
_MOST_PIECE_BYTES = tl.constexpr(4096)

# $1 source, $2 target, $3 pitch, $4 rows, $5 width, $6 bytes per piece, $7 pieces per row,
# $8 bytes for buffers, $9 bytes reserved before them.
# A lane moves one piece of one row at a time. `global_smem` is Triton's name for a kernel's shared memory.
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
