"""What dispatch + grouped GEMM takes."""

from agg.config.backends import PORTABLE
from agg.config.problem import ALL_TO_ALL, Gemm, Operator
from agg.config.tiles import LEAST_SCATTER_EDGE
from agg.ops.dispatch_gemm.defaults import dispatch_defaults
from agg.ops.gemm_rs.rules import ONLY_GATHERING

_UNUSED = {name: value for name, value in ONLY_GATHERING.items() if name != "chunk_kib"} | {"algorithm": None}

DISPATCH_GEMM = Operator(
    name="dispatch-gemm",
    title="dispatch + grouped GEMM",
    collective=ALL_TO_ALL,
    travels="k",
    dispatches=True,
    gemm=Gemm({PORTABLE: dispatch_defaults}, LEAST_SCATTER_EDGE, _UNUSED),
)
