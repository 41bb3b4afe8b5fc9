"""From settings to a job: every name checked, every shape with its own options."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from agg.errors import BadInput
from agg.plan.job import Job, Method, RowRequest
from agg.plan.links import choose_link
from agg.plan.names import DTYPES, IMPLS, OPS, choose
from agg.plan.overrides import given_options, unused_overrides
from agg.plan.placement import Torchrun, choose_placement, choose_world
from agg.plan.settings import Settings
from agg.plan.shapes import Shape, check_shape, parse_shape

MAX_COUNT = 1_000_000
MAX_TIMEOUT_S = 86_400
# Beyond this many FLOPs, one call in the interpreter takes over ten seconds.
_SLOW_ON_CPU_FLOPS = 2**33


def make_job(
    settings: Settings, environ: Mapping[str, str], count_gpus: Callable[[], int]
) -> tuple[Job, list[str]]:
    """The job, and warnings for its user."""
    torchrun = Torchrun.detect(environ)
    placement = choose_placement(settings.placement, count_gpus, torchrun)
    world = choose_world(settings.world, placement, count_gpus, torchrun)
    op = choose("op", OPS[0] if settings.op is None else settings.op, OPS)
    dtype = choose("dtype", DTYPES[0] if settings.dtype is None else settings.dtype, DTYPES)
    shapes = _shapes(settings.shapes, placement, world)
    ids = _row_ids(op, dtype, shapes)
    job = Job(
        op=op,
        dtype=dtype,
        placement=placement,
        link=choose_link(placement, settings.link),
        world=world,
        impls=_impls(settings.impls, placement),
        method=_method(settings),
        rows=tuple(
            RowRequest(row_id, shape, given_options(shape, world, settings, environ))
            for row_id, shape in zip(ids, shapes, strict=True)
        ),
    )
    warnings = unused_overrides(shapes, world, settings, environ)
    if placement == "cpu" and (slow := [str(shape) for shape in shapes if shape.flops > _SLOW_ON_CPU_FLOPS]):
        warnings.append(
            f"The cpu placement interprets the kernel, which takes minutes to hours for {', '.join(slow)}. "
            "Shapes up to 1024 take seconds."
        )
    return job, warnings


def _shapes(written: Sequence[str] | None, placement: str, world: int) -> list[Shape]:
    if written is None:
        return _default_shapes(placement, world)
    if not written:
        raise BadInput("The list of shapes is empty. Name at least one, as in --shapes 4096,8192.")
    shapes = [parse_shape(text, world) for text in written]
    return [check_shape(shape, world, text) for shape, text in zip(shapes, written, strict=True)]


def _default_shapes(placement: str, world: int) -> list[Shape]:
    """Square sizes, rounded up to what the world size divides."""
    sizes = {"cpu": (128, 256, 512), "shared": (4096, 8192, 16384)}.get(placement, (4096, 8192, 16384, 32768))
    unit = 8 * world
    rounded = dict.fromkeys(-(-size // unit) * unit for size in sizes)
    return [Shape(size, size // world, size) for size in rounded]


def _row_ids(op: str, dtype: str, shapes: Sequence[Shape]) -> list[str]:
    seen: Counter[Shape] = Counter()
    ids = []
    for shape in shapes:
        seen[shape] += 1
        ids.append(f"{op}-{shape}-{dtype}" + (f"-{seen[shape]}" if seen[shape] > 1 else ""))
    return ids


def _impls(written: Sequence[str] | None, placement: str) -> tuple[str, ...]:
    if written is None:
        return tuple(impl for impl in IMPLS if impl != "copy" or placement == "gpus")
    chosen = {choose("implementation", name, IMPLS) for name in written}
    if not chosen:
        raise BadInput(f"The list of implementations is empty. Choose from: {', '.join(IMPLS)}.")
    return tuple(impl for impl in IMPLS if impl in chosen)


def _method(settings: Settings) -> Method:
    counts = (
        ("warmup", settings.warmup, 0),
        ("iters", settings.iters, 1),
        ("check_calls", settings.check_calls, 0),
    )
    for name, count, least in counts:
        if count is not None and not least <= count <= MAX_COUNT:
            raise BadInput(f"{name} cannot be {count}. Use {least} to {MAX_COUNT}.")
    timeout_s = Method.timeout_s if settings.timeout is None else settings.timeout
    check_timeout(timeout_s)
    return Method(settings.warmup, settings.iters, settings.check_calls or 0, float(timeout_s))


def check_timeout(timeout_s: float) -> None:
    if not 0.1 <= timeout_s <= MAX_TIMEOUT_S:
        raise BadInput(f"timeout cannot be {timeout_s}. Use 0.1 to {MAX_TIMEOUT_S} seconds.")
