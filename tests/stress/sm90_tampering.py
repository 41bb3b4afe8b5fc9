"""As tampering.py, for the Hopper back end: warps dawdle before they push, load or add."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from agg.kernels.sm90 import ag_gemm, arrivals, entry, gemm_rs, inbox, push_role, reduce_role
from agg.kernels.sm90.gemm_ar import finish_role, last_shot
from agg.kernels.sm90.instructions import fence_acquire, from_first_lane, now_ns
from agg.kernels.sm90.moe import dispatch_gemm, line_up_role, send_role, sum_role
from agg.kernels.sm90.moe.send_role import copy_token
from agg.kernels.sm90.pipeline import load_rows, load_whole_rows
from agg.kernels.sm90.signals import book_link
from agg.kernels.sm90.vectors import load_vectors


@gluon.jit
def _dawdle():
    """One time in 16 a warp sleeps for up to 16 us, and one in 256 for up to a quarter of a millisecond."""
    bits = from_first_lane((((now_ns() + gl.program_id(0)) * 0x2545F4914F6CDD1D) >> 32).to(gl.int32)) & 0x7FFFFFFF
    if bits % 16 == 0:
        ns = (bits >> 8) % gl.where(bits % 256 == 0, 262144, 16384)
        gl.inline_asm_elementwise("nanosleep.u32 $1; mov.b32 $0, 0;", "=r,r", [ns], gl.int32, False, 1)


@gluon.jit
def _before_a_push(push, chunk, start_ns):
    _dawdle()


@gluon.jit
def _before_a_load(pipeline, cursor, a, a_bands, row, step, bands, TILING: gl.constexpr):
    _dawdle()
    load_rows(pipeline, cursor, a, a_bands, row, step, bands, TILING)


@gluon.jit
def _before_an_own_load(pipeline, cursor, shard, row, step, TILING: gl.constexpr):
    _dawdle()
    load_whole_rows(pipeline, cursor, shard, row, step, TILING)


@gluon.jit
def _before_a_sum():
    fence_acquire()
    _dawdle()


@gluon.jit
def _before_a_last_shot(exchange, link, size_bytes):
    _dawdle()
    return book_link(exchange, link, size_bytes)


@gluon.jit
def _before_a_poll(places, other):
    _dawdle()
    return load_vectors(places, other)


@gluon.jit
def _before_a_token(tables, source, distance, VECTORS: gl.constexpr):
    _dawdle()
    copy_token(tables, source, distance, VECTORS)


@gluon.jit
def _none_missing(vectors, SOURCES: gl.constexpr):
    return gl.to_tensor(SOURCES)


@gluon.jit
def _no_wait(exchange, abort_flag, first, second, third=0, fourth=0, fifth=0):
    return gl.to_tensor(True)


@gluon.jit
def _all_present(exchange, abort_flag, row_vectors, epoch, row, pieces, segment):
    return segment + 1


@gluon.jit
def _is_earlier(flag, epoch):
    return flag - epoch < 0


def tamper(without):
    push_role._keep_order, reduce_role.fence_acquire = _before_a_push, _before_a_sum
    ag_gemm.load_rows = gemm_rs.load_rows = dispatch_gemm.load_rows = _before_a_load
    ag_gemm.load_whole_rows = _before_an_own_load
    last_shot.book_link, inbox.load_vectors = _before_a_last_shot, _before_a_poll
    send_role.copy_token = line_up_role.copy_token = _before_a_token
    if without in ("buffer", "rows", "cells"):
        # A later call's flags then count too, so that its rows show as wrong elements and not as a timeout.
        arrivals.is_unset = reduce_role.is_unset = _is_earlier
    if without == "buffer":
        entry.wait_for_buffer = _no_wait
    elif without == "rows":
        ag_gemm.acquire_rows = finish_role.acquire_rows = _all_present
    elif without == "cells":
        reduce_role.acquire_strip = last_shot.acquire_strip = _no_wait
    elif without == "row-of-cells":
        finish_role.acquire_strip = _no_wait
    elif without == "tokens":
        line_up_role.acquire_tokens = _no_wait
    elif without == "lineup":
        dispatch_gemm.acquire_lined_up = _no_wait
    elif without == "panels":
        sum_role.acquire_panel = _no_wait
    elif without == "inbox":
        inbox.first_missing = _none_missing
