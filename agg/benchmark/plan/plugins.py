"""Finding the plug-ins that a flag names or a package offers, without running any of their code."""

import re
import symtable
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

from agg.benchmark.plan.job import Job, Plugin, impls_of
from agg.errors import BadInput
from agg.files import read_text
from agg.ops.registry import OPERATORS

ENTRY_POINTS = "agg.implementations"
OWN_IMPLS = frozenset(impl for operator in OPERATORS.values() for impl in impls_of(operator))
_NAME = re.compile(r"\w[\w.+-]{0,39}", re.ASCII)
_FORM = "Write it as in --plugin mine=my_kernel.py:prepare."


def installed_plugins() -> list[Plugin]:
    found = {point.name: Plugin(point.name, point.value) for point in entry_points(group=ENTRY_POINTS)}
    return [found[name] for name in sorted(found)]


def has_valid_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and name.lower() not in OWN_IMPLS


def parse_plugins(texts: Sequence[str]) -> tuple[Plugin, ...]:
    found: dict[str, Plugin] = {}
    for plugin in map(_parse, texts):
        if found.setdefault(plugin.name.lower(), plugin) != plugin:
            raise BadInput(f"Two plug-ins are named {plugin.name}. Give each a name of its own.")
    return tuple(found.values())


def _parse(text: str) -> Plugin:
    """NAME=file.py:function, or the name of an installed one."""
    name, equals, target = text.partition("=")
    installed = (one for one in installed_plugins() if one.name == name)
    plugin = _in_file(name.strip(), target, text) if equals else next(installed, None)
    if plugin is None:
        raise BadInput(f"--plugin {text!r} has no '=', and no installed plug-in has that name. {_FORM}")
    if not has_valid_name(plugin.name):
        raise BadInput(
            f"A plug-in cannot be named {plugin.name!r}. Use up to 40 letters, digits, '-' and '_', "
            f"and none of {', '.join(sorted(OWN_IMPLS))}."
        )
    return plugin


def _in_file(name: str, target: str, text: str) -> Plugin:
    file, _, function = target.rpartition(":")
    if not file or not function.isidentifier():
        raise BadInput(f"--plugin {text!r} does not name a file and a function. {_FORM}")
    path = Path(file).expanduser()
    source = read_text(path, "plug-in")
    try:
        defined = symtable.symtable(source, file, "exec").get_identifiers()
    except (SyntaxError, ValueError, RecursionError) as error:
        raise BadInput(f"The plug-in {file} is not valid Python: {error}. Correct it.") from None
    if function not in defined and "import *" not in source:
        raise BadInput(f"The plug-in {file} has no function {function}. Name one that takes an agg.Case.")
    return Plugin(name, function, path.resolve())


def choose_plugins(
    given: Sequence[Plugin], impls: Sequence[str] | None
) -> tuple[list[Plugin], list[str] | None, list[str]]:
    """Those given, and the installed ones that `impls` leaves in. Also the rest of `impls`, and warnings."""
    asked = {impl.strip().lower() for impl in impls or ()}
    chosen, warnings = {plugin.name.lower(): plugin for plugin in given}, []
    for plugin in installed_plugins():
        if not has_valid_name(plugin.name):
            warnings.append(
                f"The installed plug-in {plugin.name!r} has a name that agg cannot use, and is left out."
            )
        elif impls is None or plugin.name.lower() in asked:
            chosen.setdefault(plugin.name.lower(), plugin)
    rest = None if impls is None else [impl for impl in impls if impl.strip().lower() not in chosen]
    return list(chosen.values()), rest, warnings


def with_plugins(job: Job, plugins: Sequence[Plugin], alone: bool = False) -> Job:
    """They enter the rows that have a fused kernel to rival. If `alone`, nothing else is timed there."""
    if not job.operator.gemm:
        return job
    impls = (*(() if alone else job.impls), *(plugin.name for plugin in plugins))
    return replace(job, impls=impls, plugins=tuple(plugins))
