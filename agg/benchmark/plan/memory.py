"""How much memory a row takes to run and check, so that one that cannot fit is refused in advance."""

from typing import NamedTuple

from agg.benchmark.plan.experts.load import load_of
from agg.benchmark.plan.experts.routing import Routing
from agg.benchmark.plan.job import Job, RowRequest
from agg.config.exchange_layout import MOST_CTAS
from agg.config.names import ELEMENT_BYTES
from agg.config.problem import ALL_REDUCE
from agg.config.shape import Shape
from agg.errors import BadInput
from agg.ops.gemm_ar.defaults import rows_for_a_sweep

# Calls that the back-to-back check queues, each with a shard and an output of its own, before it looks.
BURST_CALLS = 8
# The checker works on float32 slabs of about this many elements.
SLAB_ELEMENTS = 2**25
_SLABS_AT_ONCE = 6
# The buffer that evicts L2, cuBLAS's workspace and the allocators' rounding.
_GPU_EXTRA_BYTES = 2**30


class Needs(NamedTuple):
    rank_bytes: int
    emulated_bytes: int  # of the emulated peers' buffer, which on the host link is pinned


def rank_needs_bytes(job: Job, row: RowRequest) -> int:
    shape = row.shape
    slabs = _SLABS_AT_ONCE * min(4 * SLAB_ELEMENTS, 2 * max(_matrix_bytes(shape)))
    # A plug-in has copies of the operands, and is taken to need as much again as A and the product.
    plugins = 0 if job.placement == "solo" else len(job.plugins) * 2 * sum(_matrix_bytes(shape))
    return _needs(job, row).rank_bytes + plugins + slabs + (0 if job.placement == "cpu" else _GPU_EXTRA_BYTES)


def check_memory(job: Job, row: RowRequest, rank_bytes: int, host_bytes: int) -> None:
    emulated_bytes = _needs(job, row).emulated_bytes
    needs = [("host memory, pinned", emulated_bytes, host_bytes)] if job.link.name == "host" else []
    needs.append(("memory per rank", rank_needs_bytes(job, row), rank_bytes))
    for what, needed, free in needs:
        if needed > free:
            raise BadInput(
                f"Shape {row.shape} needs {needed / 2**30:,.1f} GiB of {what}, to run and be checked, "
                f"and {free / 2**30:,.1f} GiB is free. Use a smaller shape"
                + (" or fewer ranks." if job.placement in ("shared", "cpu") else ".")
            )


def _needs(job: Job, row: RowRequest) -> Needs:
    shape = row.shape
    if row.routing:
        return experts_needs(job, shape, row.routing, row.gated)
    if not job.has_kernel:
        return weight_gradient_needs(job, shape)
    if job.operator.collective == ALL_REDUCE:
        return gemm_ar_needs(job, shape)
    if job.operator.collective != "gather":
        return gemm_rs_needs(job, shape)
    return (ag_gemm_needs if job.operator.gemm else gather_needs)(job, shape)


def _matrix_bytes(shape: Shape) -> list[int]:
    """Of A, the weight and their product."""
    return [ELEMENT_BYTES * size for size in (shape.m * shape.k, shape.n * shape.k, shape.m * shape.n)]


def gather_needs(job: Job, shape: Shape) -> Needs:
    a, _, out = _matrix_bytes(shape)
    # The true A and the workspace's two buffers; on solo also the peers' shards.
    copies_of_a = 4 if job.placement == "solo" and job.link.name != "host" else 3
    reference = 2 * out
    burst = BURST_CALLS * (a // job.world + out) + a + reference if job.method.check_calls else 0
    return Needs(copies_of_a * a + out + reference + burst, a)


def ag_gemm_needs(job: Job, shape: Shape) -> Needs:
    a, weight, out = _matrix_bytes(shape)
    # PyTorch's operator allocates a gathered A and an output for each call, and a buffer for the shard.
    async_tp = a + out + a // job.world if "async-tp" in job.impls and job.placement in ("gpus", "shared") else 0
    return Needs(gather_needs(job, shape).rank_bytes + weight + async_tp, a)


def gemm_rs_needs(job: Job, shape: Shape) -> Needs:
    a, weight, out = _matrix_bytes(shape)
    burst = BURST_CALLS * (a + out // job.world) + out if job.method.check_calls else 0
    # The partial product: the workspace's two, a baseline's, and async-tp's or two of the emulated peers'.
    return Needs(a + weight + 5 * out + 7 * out // job.world + burst, out)


def gemm_ar_needs(job: Job, shape: Shape) -> Needs:
    a, weight, out = _matrix_bytes(shape)
    buffer = rows_for_a_sweep(None, shape.m, job.world, MOST_CTAS) * (out // shape.m)
    outputs = 3 * out if job.epilogue else out  # with the residual and the normed rows
    burst = BURST_CALLS * (a + outputs) if job.method.check_calls else 0
    # Emulated peers have a third buffer. The baselines hold up to six products, and the checker six in float32.
    return Needs(a + weight + 3 * buffer + outputs + (6 + 2 * 6) * out + burst, buffer + out)


def routing_bytes(job: Job, shape: Shape, routing: Routing) -> int:
    """What agg's kernel holds beside the workspace's buffers."""
    return routing.experts.routing_bytes(shape.m, job.world, shape.k, shape.n * (job.operator.crossings > 1))


def experts_needs(job: Job, shape: Shape, routing: Routing, gated: bool) -> Needs:
    """On the busiest rank."""
    operator, (m, n, k) = job.operator, shape
    rows, matrices = load_of(routing, m, job.world).rows, operator.matrices + gated
    tokens, weight, _ = _matrix_bytes(shape)
    wide, narrow = (ELEMENT_BYTES * rows * width for width in (k, n))
    # The checker draws one more expert, and has it in float32 too.
    weights = (routing.experts.total // job.world + 3) * matrices * weight
    # Every rank's tokens and sums, the workspace's two buffers, the baselines' two, and the checker's in float32.
    held = (2 + 2 + 2 + 4) * tokens
    # The baselines' rows before and after each GEMM, and the checker's in float32.
    held += (3 + 4) * wide + (3 + 4) * matrices * narrow
    burst = BURST_CALLS * (2 * tokens + narrow) if job.method.check_calls else 0
    return Needs(weights + routing_bytes(job, shape, routing) + held + burst, 0)


def weight_gradient_needs(job: Job, shape: Shape) -> Needs:
    a, weight, out = _matrix_bytes(shape)
    alone = a + out + 3 * weight  # the gradient has a reference in float32
    if not job.operator.collective:
        return Needs(alone, 0)
    # The workspace's two buffers, the emulated peers', Aᵀ for those, and the fused call's columns and product.
    return Needs(alone + 4 * a + a // job.world + weight, a)
