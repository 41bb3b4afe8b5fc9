"""The operators, by name."""

from agg.config.problem import Operator
from agg.ops.ag_gemm.rules import AG_GEMM
from agg.ops.gather.rules import GATHER
from agg.ops.gemm_rs.rules import GEMM_RS

OPERATORS = {operator.name: operator for operator in (AG_GEMM, GEMM_RS, GATHER)}
DEFAULT_OP = AG_GEMM.name


def operator_of(op: str) -> Operator:
    """A results file may name one that this release lacks. Its rows are then read as plain transfers."""
    return OPERATORS.get(op, GATHER)
