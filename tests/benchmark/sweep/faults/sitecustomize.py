"""On a sweep's PYTHONPATH, this spoils rank 1's work. A row's N chooses how."""

import os
import signal
import time

import tests.startup.sitecustomize  # noqa: F401  which this file shadows

STALE_BLOCK, NOT_A_NUMBER, WRONG_GATHER, LATE, BACK_TO_BACK, WRONG_BASELINE, SLOW = 256, 16, 24, 32, 40, 48, 56
FROZEN, NO_MEMORY, NO_MEMORY_LATER, ASLEEP = 64, 72, 80, 88
SLOW_S = 0.3


def spoil_output(out):
    out[-1] = 0


def after_fused(n, nth_check, trial):
    if n == STALE_BLOCK:
        # One of the block's 16 steps along K used the wrong data.
        trial.out[128:, 128:] -= trial.a[128:, :16] @ trial.weight[128:, :16].T
    elif n == NOT_A_NUMBER:
        trial.out[3, 5] = float("nan")
    elif n == WRONG_GATHER:
        trial.gathered[0, 0] += 1
    elif n == NO_MEMORY_LATER and nth_check > 1:
        trial.empty(2**30, 2**30)
    elif n == LATE and nth_check > 1:
        spoil_output(trial.out)


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    from agg.benchmark.operators import ag_gemm as ag_gemm_trial
    from agg.benchmark.sweep import row

    check_impls, measure, all_gather_gemm = row.check_impls, row.measure, ag_gemm_trial.all_gather_gemm
    checks = []  # the N of each check so far
    checked_outs = []

    def check_spoilt(trial, *rest):
        n, impls = len(trial.weight), trial.impls
        checks.append(n)
        checked_outs[:] = [trial.out.data_ptr()]
        if n == NO_MEMORY:
            trial.empty(2**30, 2**30)

        def fused():
            if n == FROZEN:
                os.kill(os.getpid(), signal.SIGSTOP)
            if n == ASLEEP:
                time.sleep(3600)
            impls["fused"]()
            after_fused(n, checks.count(n), trial)

        trial.impls = impls | {"fused": fused} | ({"gemm": lambda: None} if n == WRONG_BASELINE else {})
        try:
            return check_impls(trial, *rest)
        finally:
            trial.impls = impls

    def measure_slowed(calls, *rest):
        slowed = {"gemm": lambda: time.sleep(SLOW_S)} if checks[-1] == SLOW else {}
        return measure(calls | slowed, *rest)

    def spoilt_call(shard, weight, out, *rest):
        all_gather_gemm(shard, weight, out, *rest)
        if len(weight) == BACK_TO_BACK and out.data_ptr() not in checked_outs:
            spoil_output(out)

    row.check_impls, row.measure, ag_gemm_trial.all_gather_gemm = check_spoilt, measure_slowed, spoilt_call


if os.environ.get("LOCAL_RANK") == "1":
    install()
