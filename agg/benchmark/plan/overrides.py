"""Which options apply to which shape. Each shape's are worked out from the inputs alone."""

from collections.abc import Iterable, Mapping, Sequence

from agg.benchmark.plan.job import Given
from agg.benchmark.plan.settings import Override, Settings, give
from agg.benchmark.plan.shapes import parse_shape
from agg.config.shape import Shape
from agg.errors import BadInput

ENVIRONMENT_PREFIX = "AG_GEMM_INTRA_OVERRIDE_"
SOURCES_WEAKEST_FIRST = ("sweep-file", "command-line", "per-shape-table", "per-shape", "environment")


def given_options(shape: Shape, world: int, settings: Settings, environ: Mapping[str, str]) -> dict[str, Given]:
    """The strongest value of each option that anyone gave for `shape`."""
    candidates = list(settings.options)
    candidates += [(o.name, o.given) for o in settings.overrides if _key(o, world, settings) == shape]
    variable = f"{ENVIRONMENT_PREFIX}{shape.m}"
    if value := environ.get(variable, "").strip():
        candidates.append(give("num_intra_comm_sms", value, "environment", f"{variable}={value}"))
    _refuse_conflicts(candidates)
    return dict(sorted(candidates, key=lambda candidate: SOURCES_WEAKEST_FIRST.index(candidate[1].source)))


def _key(override: Override, world: int, settings: Settings) -> Shape:
    try:
        return parse_shape(override.shape, world, str(settings.op))
    except BadInput as error:
        raise BadInput(f"{override.given.origin}: {error}") from None


def _refuse_conflicts(candidates: Iterable[tuple[str, Given]]) -> None:
    seen: dict[tuple[str, str], Given] = {}
    for name, given in candidates:
        first = seen.setdefault((name, given.source), given)
        if first.value != given.value:
            raise BadInput(f"{first.origin} and {given.origin} set {name} differently. Keep one.")


def unused_overrides(
    shapes: Sequence[Shape], world: int, settings: Settings, environ: Mapping[str, str]
) -> list[str]:
    """A warning for each override that no shape of the sweep will take."""
    unused = [o.given.origin for o in settings.overrides if _key(o, world, settings) not in shapes]
    used_variables = {f"{ENVIRONMENT_PREFIX}{shape.m}" for shape in shapes}
    unused += sorted(
        name
        for name, value in environ.items()
        if name.startswith(ENVIRONMENT_PREFIX) and value.strip() and name not in used_variables
    )
    return [f"{origin} matches no shape in this sweep and has no effect." for origin in unused]
