"""What a job's rows compute: written shapes or a model's layers, in each phase and with each routing."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from agg.benchmark.plan.experts.choice import choose_routing, read_sources
from agg.benchmark.plan.experts.routing import UNIFORM, Routing
from agg.benchmark.plan.job import NO_ROLE, Role
from agg.benchmark.plan.models.transformer import Model
from agg.benchmark.plan.settings import Settings
from agg.benchmark.plan.shapes import ROW_ALIGNMENT, check_shape, layer_shape, parse_extent, parse_shape
from agg.benchmark.plan.variants import VARIANTS, parse_size
from agg.config.names import choose, operand_bytes
from agg.config.problem import Operator
from agg.config.shape import Shape
from agg.errors import BadInput
from agg.ops.ag_gemm.rules import AG_GEMM
from agg.ops.gemm_rs.rules import GEMM_RS
from agg.ops.registry import AG_WGRAD, OPERATORS, WGRAD

MAX_ROWS = 100_000
_DEFAULT_TOKENS = ("4096", "8192")
PHASES = FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = "forward", "input-gradient", "weight-gradient"

# The products of a backward pass, as agg's own autograd runs them.
# A column-parallel layer keeps only a rank's share of A, and gathers it again for the weight's gradient.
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


class Case(NamedTuple):
    shape: Shape
    variant: str | None = None
    label: str | None = None
    warnings: tuple[str, ...] = ()
    role: Role = NO_ROLE
    routing: Routing | None = None
    gated: bool = False


def in_phase(case: Case, phase: str | None) -> Case:
    if phase is None:
        return case
    label = case.label if phase == FORWARD else " ".join(filter(None, (case.label, phase)))
    return case._replace(shape=shape_in(phase, case.shape), label=label, role=case.role._replace(phase=phase))


def gemm_cases(settings: Settings, placement: str, world: int) -> list[Case]:
    if settings.sizes is not None or settings.variant is not None:
        raise BadInput("Sizes and variants are for the gather alone. Add --op gather, or use --shapes.")
    if isinstance(model := settings.model, Model):
        # JSON can spell text that UTF-8 cannot, and a row with it could not be saved.
        name = model.name.encode(errors="replace").decode()
        model = replace(model, name=name, routes_experts=settings.routes_experts)
        of_model = _expert_cases if OPERATORS[str(settings.op)].has_experts else _model_cases
        return _written_cases(settings.shapes or [], settings, world) + of_model(model, settings, world)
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


def _token_counts(settings: Settings, layers: int) -> list[int]:
    written = _not_empty(
        _DEFAULT_TOKENS if settings.tokens is None else settings.tokens, "tokens", "--tokens 4096,8192"
    )
    check_count(len(written) * layers)
    return [parse_extent(text, "number of tokens", "--tokens 4096,8k") for text in written]


def _model_cases(model: Model, settings: Settings, world: int) -> list[Case]:
    op = str(settings.op)
    layers = model.row_parallel() if OPERATORS[op].divides == "k" else model.column_parallel()
    counts = _token_counts(settings, len(layers))
    cases, warnings = [], tuple(model.warnings(world))
    for layer, whole, width, blocks in layers:
        label = f"{model.name} {layer}"
        if width % (world * ROW_ALIGNMENT):
            raise BadInput(
                f"The {width} columns of {label} do not make 16-byte rows on each of {world} ranks. "
                f"Use a world size that divides {width / ROW_ALIGNMENT:g}, or --shapes."
            )
        for tokens in counts:
            # As a server pads a batch for sequence parallelism, so that every rank has as many rows.
            shape = layer_shape(op, tokens + -tokens % OPERATORS[op].row_multiple(world), whole, width // world)
            check_shape(shape, world, f"{shape} ({label})", str(settings.dtype), op)
            role = Role(model.name, layer, tokens, FORWARD, blocks, model.guess)
            cases.append(Case(shape, label=label, warnings=warnings, role=role))
    return cases


def _expert_cases(model: Model, settings: Settings, world: int) -> list[Case]:
    """A layer's routed experts. Tokens are padded as for the other layers, and the padding goes to no expert."""
    operator = OPERATORS[str(settings.op)]
    if not (experts := model.experts):
        raise BadInput(f"{model.name} has no experts. For --op {operator.name} use a model such as mixtral-8x7b.")
    layer = "moe" if operator.crossings > 1 else "dispatch" if operator.dispatches else "combine"
    if layer == "moe" and not model.gated:
        raise BadInput(f"The experts of {model.name} have no gate. Use --op dispatch-gemm,gemm-combine.")
    if experts.total % world:
        raise BadInput(
            f"The {experts.total} experts of {model.name} do not divide among {world} ranks. "
            f"Use a world size that divides {experts.total}."
        )
    label, cases, warnings = f"{model.name} {layer}", [], (model.guess,) if model.guess else ()
    for tokens in _token_counts(settings, 1):
        shape = Shape(tokens + -tokens % world, experts.width, model.hidden)
        check_shape(shape, world, f"{shape} ({label})", str(settings.dtype), operator.name)
        role = Role(model.name, layer, tokens, FORWARD, experts.blocks, model.guess)
        cases.append(Case(shape, None, label, warnings, role, gated=layer == "dispatch" and model.gated))
    return cases


def with_routings(cases: list[Case], settings: Settings, world: int) -> list[Case]:
    """Each case once for each routing, where the operator has experts."""
    if not OPERATORS[str(settings.op)].has_experts:
        for name in ("experts", "top_k", "routing", "routing_seed"):
            if getattr(settings, name) is not None:
                flag = f"--{name.replace('_', '-')}"
                raise BadInput(f"--op {settings.op} has no experts. Leave {flag} out, or use --op moe.")
        return cases
    sources = read_sources([UNIFORM] if settings.routing is None else settings.routing)
    check_count(len(cases) * len(sources))
    routed = []
    for source, case in itertools.product(sources, cases):
        sizes, tokens = _expert_counts(case, settings), case.role.tokens or case.shape.m
        routing, notes = choose_routing(source, settings.routing_seed, *sizes, tokens, world)
        routed.append(case._replace(routing=routing, warnings=(*case.warnings, *notes)))
    return routed


def _expert_counts(case: Case, settings: Settings) -> tuple[int | None, int | None]:
    """All experts, and a token's. The flags are for written shapes, which without them take the model's."""
    total, top_k = settings.experts, settings.top_k
    if not isinstance(settings.model, Model) or not (own := settings.model.experts):
        return total, top_k
    if not case.role.model:
        return own.total if total is None else total, own.top_k if top_k is None else top_k
    if not settings.shapes and (total not in (None, own.total) or top_k not in (None, own.top_k)):
        raise BadInput(
            f"A token of {case.role.model} chooses {own.top_k} of {own.total} experts. Leave --experts and "
            f"--top-k out, or give its shape as --shapes {case.shape}."
        )
    return own.total, own.top_k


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


def check_count(rows: int) -> None:
    if rows > MAX_ROWS:
        raise BadInput(
            f"This sweep has {rows:,} rows, and the limit is {MAX_ROWS:,}. Shorten its lists, or split it."
        )
