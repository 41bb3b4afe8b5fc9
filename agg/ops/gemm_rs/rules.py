"""What GEMM + reduce-scatter takes."""

from agg.config.backends import PORTABLE, SM90
from agg.config.problem import Gemm, Operator
from agg.config.tiles import LEAST_SCATTER_EDGE
from agg.ops.gemm_rs.defaults import scatter_defaults
from agg.ops.gemm_rs.sm90_defaults import gemm_rs_sm90_defaults

# The options that a reduce-scatter has no use for, at the values that its rows store.
ONLY_GATHERING = {
    "num_intra_comm_sms": 0, "chunk_kib": 1, "split_tiles": 0, "split_parts": 1, "taper_parts": False,
    "stage_helpers": 0, "lockstep": False,
}  # fmt: skip

GEMM_RS = Operator(
    name="gemm-rs",
    title="GEMM + reduce-scatter",
    collective="reduce-scatter",
    travels="n",
    divides="k",
    takes_fp8=True,
    gemm=Gemm(
        {PORTABLE: scatter_defaults, SM90: gemm_rs_sm90_defaults},
        LEAST_SCATTER_EDGE,
        ONLY_GATHERING | {"algorithm": None},
        widest_exact_fp8_tile=128,
    ),
)
