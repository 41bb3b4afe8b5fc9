"""The way to the Hopper back end, which rests on Triton's experimental Gluon, and the way out if that has moved."""

import importlib
from collections.abc import Callable
from typing import Any

from agg.comm.bootstrap import COMPILE_GRACE_S, Bootstrap
from agg.errors import BadKernel
from agg.kernels.launch import OTHER_OPTIONS, as_bad_kernel
from agg.ops.buffer_turns import AlternatingCall


class Sm90Module:
    """Imported on first use, so that agg runs without Gluon. What fails for lack of it raises `BadKernel`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        with as_bad_kernel(Exception):
            found = getattr(importlib.import_module(self._name), name)
        setattr(self, name, as_bad_kernel(AttributeError, TypeError)(found) if callable(found) else found)
        return getattr(self, name)


def why_not_built(call: Callable[[], AlternatingCall], bootstrap: Bootstrap) -> str | None:
    """Compiles the call's kernel. Collective, and the same on every rank."""
    fault = None
    with bootstrap.together("compile its kernel", COMPILE_GRACE_S):
        try:
            call().compile()
        except BadKernel as error:
            fault = str(error).removesuffix(OTHER_OPTIONS)
    return next(filter(None, bootstrap.exchange(fault, "compile its kernel")), None)


def fallback_note(fault: str) -> str:
    return f"The sm90 back end is not usable here, so the slower portable one runs. {fault}."
