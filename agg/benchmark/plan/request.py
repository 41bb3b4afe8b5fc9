"""From settings to a job: every name checked, and a row for each case with each combination of its options."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from agg.benchmark.plan.backward import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, operator_in, shape_in
from agg.benchmark.plan.job import COPIES, NO_ROLE, Given, Job, Method, Role, RowRequest, impls_of
from agg.benchmark.plan.links import LoggedLink, across_nodes, choose_link, with_latency
from agg.benchmark.plan.models.lookup import load_model
from agg.benchmark.plan.models.transformer import Model
from agg.benchmark.plan.placement import (
    Torchrun,
    choose_nodes,
    choose_placement,
    choose_world,
    refuse_other_launchers,
)
from agg.benchmark.plan.settings import Settings, combine, given_options, unused_overrides
from agg.benchmark.plan.shapes import ROW_ALIGNMENT, check_shape, layer_shape, parse_extent, parse_shape
from agg.benchmark.plan.variants import VARIANTS, parse_size
from agg.config.links import Link
from agg.config.names import DTYPES, check_timeout, choose, operand_bytes
from agg.config.options import check_branches
from agg.config.problem import Operator
from agg.config.shape import Shape
from agg.errors import BadInput
from agg.ops.registry import DEFAULT_OP, OPERATORS

MAX_COUNT = 1_000_000
# Beyond this many FLOPs, one call in the interpreter takes over ten seconds.
_SLOW_ON_CPU_FLOPS = 2**33


def make_job(
    settings: Settings, environ: Mapping[str, str], count_gpus: Callable[[], int]
) -> tuple[Job, list[str]]:
    """The job of settings without lists, and warnings for its user."""
    job, warnings = build_job(settings, environ, count_gpus)
    unused = unused_overrides([row.shape for row in job.rows], job.world, replace(settings, op=job.op), environ)
    return job, [*settings.notes, *unused, *warnings]


def build_job(
    settings: Settings, environ: Mapping[str, str], count_gpus: Callable[[], int]
) -> tuple[Job, list[str]]:
    """As `make_job`, without the warnings that are about a whole sweep."""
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
    settings = replace(settings, op=op, dtype=dtype, epilogue=_epilogue(settings.epilogue, operator))
    cases = (gemm_cases if operator.gemm else gather_cases)(settings, placement, world)
    cases = [_in_phase(case, settings.phase) for case in cases]
    operator = operator_in(settings.phase, operator)
    op = operator.name
    nodes = choose_nodes(settings.nodes, world, placement, torchrun)
    link = settings.link if isinstance(settings.link, Link) else choose_link(placement, settings.link)
    link = across_nodes(link, placement, nodes, settings.inter_link)
    link = with_latency(link, settings.link_latency)
    impls, method = settings.impls, _method(settings)
    if settings.phase == WEIGHT_GRADIENT:
        # `serial` is all that agg has for it, so it stands in for whatever else is asked for.
        impls = impls and ["serial", *(impl for impl in impls if impl in impls_of(operator))]
        method = replace(method, check_calls=0)
    job = Job(
        op=op,
        dtype=dtype,
        placement=placement,
        link=link,
        world=world,
        impls=_impls(impls, impls_of(operator), link),
        method=method,
        rows=request_rows(cases, op, dtype, world, settings, environ),
        trace=bool(settings.trace and operator.gemm),
        tuned=operator.gemm is not None and settings.tuned is not False,
        energy=settings.energy is not False,
        epilogue=settings.epilogue,
    )
    shapes = [case.shape for case in cases]
    warnings = list(dict.fromkeys(warning for case in cases for warning in case.warnings))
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


def _epilogue(written: str | None, operator: Operator) -> str | None:
    if written is not None and not operator.epilogues:
        raise BadInput(f"--op {operator.name} has no epilogue. Leave --epilogue out, or use --op gemm-ar.")
    return None if written is None else choose("epilogue", written, operator.epilogues)


def _impls(written: Sequence[str] | None, valid: tuple[str, ...], link: Link) -> tuple[str, ...]:
    """By default all, but the plain copies only where they rival the gather of a library."""
    if written is None:
        return tuple(impl for impl in valid if impl not in COPIES or impl == valid[0] or link.name == "p2p")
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


MAX_ROWS = 100_000
_DEFAULT_TOKENS = ("4096", "8192")


class Case(NamedTuple):
    shape: Shape
    variant: str | None = None
    label: str | None = None
    warnings: tuple[str, ...] = ()
    role: Role = NO_ROLE


def _in_phase(case: Case, phase: str | None) -> Case:
    if phase is None:
        return case
    label = case.label if phase == FORWARD else " ".join(filter(None, (case.label, phase)))
    return case._replace(shape=shape_in(phase, case.shape), label=label, role=case.role._replace(phase=phase))


def gemm_cases(settings: Settings, placement: str, world: int) -> list[Case]:
    if settings.sizes is not None or settings.variant is not None:
        raise BadInput("Sizes and variants are for the gather alone. Add --op gather, or use --shapes.")
    if settings.model is not None:
        return _written_cases(settings.shapes or [], settings, world) + _model_cases(settings, world)
    if settings.tokens is not None:
        raise BadInput("Tokens are for a model's shapes. Add one, as in --model llama3-70b, or use --shapes.")
    if settings.shapes is None:
        sizes = {"cpu": (128, 256, 512), "shared": (4096, 8192, 16384)}.get(placement, (4096, 8192, 16384, 32768))
        # Rounded up to what the world size divides.
        unit = 16 // operand_bytes(str(settings.dtype)) * world
        return _written_cases(list(dict.fromkeys(str(size + -size % unit) for size in sizes)), settings, world)
    return _written_cases(_not_empty(settings.shapes, "shapes", "--shapes 4096,8192"), settings, world)


def _written_cases(written: Sequence[str], settings: Settings, world: int) -> list[Case]:
    check_count(len(written))
    op, dtype = str(settings.op), str(settings.dtype)
    shapes = [parse_shape(text, world, op) for text in written]
    return [Case(check_shape(shape, world, text, dtype, op)) for shape, text in zip(shapes, written, strict=True)]


def _model_cases(settings: Settings, world: int) -> list[Case]:
    model = settings.model if isinstance(settings.model, Model) else load_model(str(settings.model))
    # JSON can spell text that UTF-8 cannot, and a row with it could not be saved.
    op, model = str(settings.op), replace(model, name=model.name.encode(errors="replace").decode())
    layers = model.row_parallel() if OPERATORS[op].divides == "k" else model.column_parallel()
    written = _not_empty(
        _DEFAULT_TOKENS if settings.tokens is None else settings.tokens, "tokens", "--tokens 4096,8192"
    )
    check_count(len(written) * len(layers))
    cases, warnings = [], tuple(model.warnings(world))
    for layer, whole, width, blocks in layers:
        label = f"{model.name} {layer}"
        if width % (world * ROW_ALIGNMENT):
            raise BadInput(
                f"The {width} columns of {label} do not make 16-byte rows on each of {world} ranks. "
                f"Use a world size that divides {width / ROW_ALIGNMENT:g}, or --shapes."
            )
        for tokens in (parse_extent(text, "number of tokens", "--tokens 4096,8k") for text in written):
            # As a server pads a batch for sequence parallelism, so that every rank has as many rows.
            shape = layer_shape(op, tokens + -tokens % OPERATORS[op].row_multiple(world), whole, width // world)
            check_shape(shape, world, f"{shape} ({label})", str(settings.dtype), op)
            cases.append(
                Case(shape, label=label, warnings=warnings, role=Role(model.name, layer, tokens, FORWARD, blocks))
            )
    return cases


def gather_cases(settings: Settings, placement: str, world: int) -> list[Case]:
    if (settings.shapes, settings.model, settings.tokens) != (None, None, None):
        raise BadInput("The gather alone has no GEMM shapes. Give the size of A, as in --sizes 1MiB,256MiB.")
    if operand_bytes(str(settings.dtype)) == 1:
        raise BadInput(
            f"--dtype {settings.dtype} is for a GEMM. The gather alone moves bytes: use bf16 and --sizes."
        )
    default_sizes = ["256KiB"] if placement == "cpu" else ["1MiB", "16MiB", "256MiB"]
    sizes = _not_empty(default_sizes if settings.sizes is None else settings.sizes, "sizes", "--sizes 1MiB,256MiB")
    written = _not_empty(
        ["default"] if settings.variant is None else settings.variant, "variants", "--variant 1core"
    )
    names = [choose("variant", name, VARIANTS) for name in written]
    check_count(len(sizes) * len(names))
    return [Case(VARIANTS[name].shape(parse_size(size), world), name) for name in names for size in sizes]


def _not_empty(items: Sequence[str], what: str, example: str) -> Sequence[str]:
    if not items:
        raise BadInput(f"The list of {what} is empty. Name at least one, as in {example}.")
    return items


def request_rows(
    cases: Sequence[Case], op: str, dtype: str, world: int, settings: Settings, environ: Mapping[str, str]
) -> tuple[RowRequest, ...]:
    check_count(len(cases))
    given = [given_options(case.shape, world, settings, environ) for case in cases]
    check_count(sum(math.prod(len(option.choices()) for option in options.values()) for options in given))
    seen: Counter[str] = Counter()
    rows = []
    for case, options in zip(cases, given, strict=True):
        for swept, chosen in _combinations(options):
            name = "-".join(
                filter(
                    None, (op, case.variant, str(case.shape), dtype, settings.epilogue, *_role_in_id(case), swept)
                )
            )
            seen[name] += 1
            row_id = name + (f"-{seen[name]}" if seen[name] > 1 else "")
            rows.append(RowRequest(row_id, case.shape, chosen, case.variant, case.label, case.role))
    return tuple(rows)


def _role_in_id(case: Case) -> Iterator[str]:
    """What the operator and the shape leave unsaid."""
    if case.role.tokens not in (None, case.shape.m):
        yield f"tokens={case.role.tokens}"
    if case.role.phase == INPUT_GRADIENT:
        yield INPUT_GRADIENT


def _combinations(options: dict[str, Given]) -> Iterator[tuple[str, dict[str, Given]]]:
    """Each with the part of a row's id that tells it from the others."""
    listed = [name for name, option in options.items() if len(option.choices()) > 1]
    for chosen in combine(options):
        check_branches({name: choice.value for name, choice in chosen.items()})
        yield "-".join(f"{name}={str(chosen[name].value).lower()}" for name in listed if name in chosen), chosen


def check_count(rows: int) -> None:
    if rows > MAX_ROWS:
        raise BadInput(
            f"This sweep has {rows:,} rows, and the limit is {MAX_ROWS:,}. Shorten its lists, or split it."
        )
