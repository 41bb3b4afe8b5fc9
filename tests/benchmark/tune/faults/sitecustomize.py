"""On a tuning's PYTHONPATH, this spoils rank 1's variants. Their group_m chooses how."""

import os

import tests.startup.sitecustomize  # noqa: F401  which this file shadows

WRONG, SILENT, CRASHES, UNBUILDABLE = 3, 5, 7, 9


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    from agg.benchmark.operators.ag_gemm import AgGemmTrial
    from agg.errors import BadKernel

    fused_call = AgGemmTrial.fused_call

    def spoilt_call(trial, options):
        if options.group_m == UNBUILDABLE:
            raise BadKernel("No registers are left.")
        call = fused_call(trial, options)
        launch = call.bind()

        def spoilt():
            if options.group_m == CRASHES:
                raise RuntimeError("CUDA error: an illegal memory access was encountered\nand a page of advice")
            if options.group_m != SILENT:
                launch()
            if options.group_m == WRONG:
                trial.out[-1] += 1

        call.bind = lambda: spoilt
        return call

    AgGemmTrial.fused_call = spoilt_call


if os.environ.get("LOCAL_RANK") == "1":
    install()
