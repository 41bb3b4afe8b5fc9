"""From settings to a job: every name checked, every shape with its own options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from agg.benchmark.plan.job import Job, Method, impls_of
from agg.benchmark.plan.links import LoggedLink, across_nodes, choose_link
from agg.benchmark.plan.overrides import unused_overrides
from agg.benchmark.plan.placement import (
    Torchrun,
    choose_nodes,
    choose_placement,
    choose_world,
    refuse_other_launchers,
)
from agg.benchmark.plan.rows import gather_cases, gemm_cases, request_rows
from agg.benchmark.plan.settings import Settings
from agg.config.links import Link
from agg.config.names import DTYPES, check_timeout, choose
from agg.errors import BadInput
from agg.ops.registry import DEFAULT_OP, OPERATORS

MAX_COUNT = 1_000_000
# Beyond this many FLOPs, one call in the interpreter takes over ten seconds.
_SLOW_ON_CPU_FLOPS = 2**33


def make_job(
    settings: Settings, environ: Mapping[str, str], count_gpus: Callable[[], int]
) -> tuple[Job, list[str]]:
    """The job, and warnings for its user."""
    torchrun = Torchrun.detect(environ)
    if not torchrun:
        refuse_other_launchers(environ)
    placement = choose_placement(settings.placement, count_gpus, torchrun)
    world = choose_world(settings.world, placement, count_gpus, torchrun)
    op = choose("op", DEFAULT_OP if settings.op is None else settings.op, OPERATORS)
    operator = OPERATORS[op]
    if settings.trace and not operator.gemm:
        raise BadInput(f"--op {op} has no trace. Leave --trace out, or use --op ag-gemm.")
    dtype = choose("dtype", DTYPES[0] if settings.dtype is None else settings.dtype, DTYPES)
    settings = replace(settings, op=op, dtype=dtype)
    cases = (gemm_cases if operator.gemm else gather_cases)(settings, placement, world)
    nodes = choose_nodes(settings.nodes, world, placement, torchrun)
    link = across_nodes(choose_link(placement, settings.link), placement, nodes, settings.inter_link)
    job = Job(
        op=op,
        dtype=dtype,
        placement=placement,
        link=link,
        world=world,
        impls=_impls(settings.impls, impls_of(operator), link),
        method=_method(settings),
        rows=request_rows(cases, op, dtype, world, settings, environ),
        trace=bool(settings.trace),
        tuned=operator.gemm is not None and settings.tuned is not False,
    )
    shapes = [case.shape for case in cases]
    warnings = unused_overrides(shapes, world, settings, environ)
    warnings += dict.fromkeys(warning for case in cases for warning in case.warnings)
    if isinstance(link, LoggedLink):
        warnings += link.log.warnings(
            world, {str(shape): operator.travelling_bytes(shape, dtype) for shape in shapes}
        )
    slow = [str(case.shape) for case in cases if not case.variant and case.shape.flops > _SLOW_ON_CPU_FLOPS]
    if placement == "cpu" and slow:
        warnings.append(
            f"The cpu placement interprets the kernel, which takes minutes to hours for {', '.join(slow)}. "
            "Shapes up to 1024 take seconds."
        )
    return job, warnings


def _impls(written: Sequence[str] | None, valid: tuple[str, ...], link: Link) -> tuple[str, ...]:
    """By default all, but agg's copy alone only where it rivals the gather of a library."""
    if written is None:
        return tuple(impl for impl in valid if impl != "copy" or impl == valid[0] or link.name == "p2p")
    chosen = {choose("implementation", name, valid) for name in written}
    if not chosen:
        raise BadInput(f"The list of implementations is empty. Choose from: {', '.join(valid)}.")
    return tuple(impl for impl in valid if impl in chosen)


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
