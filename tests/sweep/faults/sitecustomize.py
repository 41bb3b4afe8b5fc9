"""On a sweep's PYTHONPATH, this spoils rank 1's work. A row's N chooses how."""

import os
import signal
import time
from dataclasses import replace

STALE_BLOCK, NOT_A_NUMBER, WRONG_GATHER, LATE, BACK_TO_BACK, WRONG_BASELINE, SLOW = 256, 16, 24, 32, 40, 48, 56
FROZEN = 64
SLOW_S = 0.3


def spoil_output(out):
    out[-1] = 0


def after_fused(n, nth_check, operands, workspace):
    if n == STALE_BLOCK:
        # One of the block's 16 steps along K used the wrong data.
        operands.out[128:, 128:] -= operands.a[128:, :16] @ operands.weight[128:, :16].T
    elif n == NOT_A_NUMBER:
        operands.out[3, 5] = float("nan")
    elif n == WRONG_GATHER:
        workspace.gathered(len(operands.a))[0, 0] += 1
    elif n == LATE and nth_check > 1:
        spoil_output(operands.out)


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    from agg.measure import check
    from agg.sweep import row

    check_impls, measure, all_gather_gemm = row.check_impls, row.measure, check.all_gather_gemm
    checks = []  # the N of each check so far

    def check_spoilt(impls, operands, workspace, *rest):
        n = len(operands.weight)
        checks.append(n)

        def fused():
            if n == FROZEN:
                os.kill(os.getpid(), signal.SIGSTOP)
            impls["fused"].run()
            after_fused(n, checks.count(n), operands, workspace)

        spoilt = {"fused": replace(impls["fused"], run=fused)}
        if n == WRONG_BASELINE:
            spoilt["gemm"] = replace(impls["gemm"], run=lambda: None)
        return check_impls(impls | spoilt, operands, workspace, *rest)

    def measure_slowed(calls, *rest):
        slowed = {"gemm": lambda: time.sleep(SLOW_S)} if checks[-1] == SLOW else {}
        return measure(calls | slowed, *rest)

    def spoilt_call(shard, weight, out, *rest):
        all_gather_gemm(shard, weight, out, *rest)
        if len(weight) == BACK_TO_BACK:
            spoil_output(out)

    row.check_impls, row.measure, check.all_gather_gemm = check_spoilt, measure_slowed, spoilt_call


if os.environ.get("LOCAL_RANK") == "1":
    install()
