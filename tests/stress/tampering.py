"""Changes to the kernel for a stress run: a random delay at every trace event, and guards removed."""

import importlib
import random
import time

import triton
import triton.language as tl

from agg.kernels.portable import ag_gemm, compute_role, gemm_rs, push_role, put_role
from agg.kernels.portable.gemm_ar import kernel, one_shot, two_shot
from agg.kernels.portable.moe import dispatch_gemm, gemm_combine, send_role, sum_role
from agg.kernels.protocol import arrivals, inter_node
from agg.kernels.protocol.instructions import INTERPRETED, device_function
from tests.stress import sm90_tampering
from tests.stress.order import BUFFER_GUARDS, GUARDS


@triton.jit
def _dawdle_on_gpu(seed, slot, activity):
    """One step in 8 sleeps for up to 16 us, and one in 128 for up to a quarter of a millisecond."""
    if seed is not None:  # the gather alone has no trace
        bits = (tl.load(seed) + tl.program_id(0) * 7919 + slot * 104729 + activity) * 0x2545F4914F6CDD1D
        bits = (bits >> 32).to(tl.int32) & 0x7FFFFFFF
        if bits % 8 == 0:
            ns = (bits >> 8) % tl.where(bits % 128 == 0, 262144, 16384)
            tl.inline_asm_elementwise("nanosleep.u32 $1; mov.b32 $0, 0;", "=r,r", [ns], tl.int32, False, 1)


@device_function
def _no_wait(call, first=0, second=0, third=0, fourth=0, fifth=0):
    return tl.full((), True, tl.int1)


@device_function
def _all_present(call, row, end_row, present, wanted, row_vectors):
    return row_vectors


@device_function
def _none_missing(bits):
    return bits != bits


@device_function
def _is_earlier(call, flags):
    return flags - call.epoch < 0


def tamper(without, seed):
    chance = random.Random(seed)

    def dawdle_in_interpreter(seed, slot, activity):
        if chance.random() < 0.02:
            time.sleep(chance.uniform(0, 0.6))

    of_experts = dispatch_gemm, send_role, gemm_combine, sum_role
    for module in (ag_gemm, compute_role, gemm_rs, push_role, put_role, kernel, one_shot, two_shot, *of_experts):
        module.record_event = dawdle_in_interpreter if INTERPRETED else _dawdle_on_gpu
    sm90_tampering.tamper(without)
    # So that small shards travel in several puts.
    inter_node._FEWEST_PUT_VECTORS = tl.constexpr(256 if INTERPRETED else 1024)
    if without in BUFFER_GUARDS:
        # A later call's flags then count too, so that its rows show as wrong elements and not as a timeout.
        arrivals._is_unset, inter_node._THIS_CALL = _is_earlier, inter_node._ANY_LATER
    name, *modules = GUARDS[without] if without else [None]
    for module in modules:
        stand_in = {"rows": _all_present, "inbox": _none_missing}.get(without, _no_wait)
        setattr(importlib.import_module(f"agg.kernels.{module}"), name, stand_in)
