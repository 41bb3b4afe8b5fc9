"""The products of a layer's backward pass, as agg's own autograd runs them."""

from agg.config.problem import Operator
from agg.config.shape import Shape
from agg.ops.ag_gemm.rules import AG_GEMM
from agg.ops.gemm_rs.rules import GEMM_RS
from agg.ops.registry import AG_WGRAD, WGRAD

PHASES = FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = "forward", "input-gradient", "weight-gradient"

# A column-parallel layer keeps only its shard of A, and gathers it again for the weight's gradient.
# A row-parallel one reads the rows that the input's gradient has just gathered.
GRADIENTS = {
    AG_GEMM.name: {INPUT_GRADIENT: GEMM_RS, WEIGHT_GRADIENT: AG_WGRAD},
    GEMM_RS.name: {INPUT_GRADIENT: AG_GEMM, WEIGHT_GRADIENT: WGRAD},
}
# By the name of a weight's gradient, that of its layer's own operator.
FORWARD_OPS = {gradients[WEIGHT_GRADIENT].name: op for op, gradients in GRADIENTS.items()}


def operator_in(phase: str | None, forward: Operator) -> Operator:
    return forward if phase in (None, FORWARD) else GRADIENTS[forward.name][str(phase)]


def shape_in(phase: str | None, forward: Shape) -> Shape:
    return Shape(forward.m, forward.k, forward.n) if phase == INPUT_GRADIENT else forward
