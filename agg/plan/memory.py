"""How much memory a row takes to run and check, so that one that cannot fit is refused in advance."""

from agg.errors import BadInput
from agg.plan.job import Job
from agg.plan.names import ELEMENT_BYTES
from agg.plan.shapes import Shape

# Calls that the back-to-back check queues, each with a shard and an output of its own, before it looks.
BURST_CALLS = 8
# The checker works on float32 slabs of about this many elements.
SLAB_ELEMENTS = 2**25
_SLABS_AT_ONCE = 6
# The buffer that evicts L2, cuBLAS's workspace and the allocators' rounding.
_GPU_EXTRA_BYTES = 2**30


def check_memory(job: Job, shape: Shape, rank_bytes: int, host_bytes: int) -> None:
    a_bytes = shape.m * (shape.n if job.op == "gemm-rs" else shape.k) * ELEMENT_BYTES
    needs = [("host memory, pinned", a_bytes, host_bytes)] if job.link.name == "host" else []
    needs.append(("memory per rank", _rank_bytes(job, shape), rank_bytes))
    for what, needed, free in needs:
        if needed > free:
            raise BadInput(
                f"Shape {shape} needs {needed / 2**30:,.1f} GiB of {what}, to run and be checked, "
                f"and {free / 2**30:,.1f} GiB is free. Use a smaller shape"
                + (" or fewer ranks." if job.placement in ("shared", "cpu") else ".")
            )


def _rank_bytes(job: Job, shape: Shape) -> int:
    a, weight, out = (ELEMENT_BYTES * size for size in (shape.m * shape.k, shape.n * shape.k, shape.m * shape.n))
    extra = 0 if job.placement == "cpu" else _GPU_EXTRA_BYTES
    slabs = _SLABS_AT_ONCE * min(4 * SLAB_ELEMENTS, 2 * max(a, weight, out))
    if job.op == "gemm-rs":
        # The partial product: the workspace's, a baseline's, and async-tp's or two of the played peers'.
        burst = BURST_CALLS * (a + out // job.world) + out if job.method.check_calls else 0
        return a + weight + 4 * out + 7 * out // job.world + slabs + burst + extra
    if job.op == "gather":
        weight = 0
    # The true A and the gathered one; on solo also the peers' shards.
    copies_of_a = 3 if job.placement == "solo" and job.link.name != "host" else 2
    reference = 2 * out
    burst = BURST_CALLS * (a // job.world + out) + a + reference if job.method.check_calls else 0
    # PyTorch's operator allocates a gathered A and an output for each call, and a buffer for the shard.
    async_tp = a + out + a // job.world if "async-tp" in job.impls and job.placement in ("gpus", "shared") else 0
    return copies_of_a * a + weight + out + reference + slabs + burst + async_tp + extra
