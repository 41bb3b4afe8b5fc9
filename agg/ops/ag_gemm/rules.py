"""What all-gather + GEMM takes."""

from agg.config.backends import PORTABLE, SM90
from agg.config.problem import Gemm, Operator
from agg.ops.ag_gemm.defaults import ag_gemm_defaults
from agg.ops.ag_gemm.sm90_defaults import ag_gemm_sm90_defaults

AG_GEMM = Operator(
    name="ag-gemm",
    title="all-gather + GEMM",
    collective="gather",
    travels="k",
    takes_fp8=True,
    spans_nodes=True,
    gemm=Gemm(
        {PORTABLE: ag_gemm_defaults, SM90: ag_gemm_sm90_defaults},
        unused_options={"algorithm": None, "flags_in_data": None},
        takes_copy_engine=True,
    ),
)
