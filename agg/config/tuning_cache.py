"""The winners of searches, in the user's cache folder.

Each has a file of its own that is replaced whole, so concurrent writers need no lock and lose nothing.
"""

import functools
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agg.config.backends import as_given, without_idle_count
from agg.config.links import DEFAULT_LATENCY_US
from agg.config.options import KernelOptions, given_for
from agg.config.problem import Problem, Winner, fill_options
from agg.config.triton_releases import installed_triton
from agg.errors import AggError, BadInput
from agg.files import read_text, write_atomically

CACHE_FORMAT = 1
Warn = Callable[[str], None]


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "agg", "tuned")


@functools.cache
def kernel_version() -> str:
    """Changes with the kernels' source and with Triton, after which an old winner says little."""
    return f"{source_digest(Path(__file__).parents[1])}+triton-{installed_triton()}"


def source_digest(package: Path) -> str:
    """Of the names and contents of the kernels' files, and of the layout of the signals that they use."""
    digest = hashlib.sha256()
    for source in sorted([*(package / "kernels").rglob("*.py"), package / "config" / "exchange_layout.py"]):
        digest.update(source.relative_to(package).as_posix().encode())
        digest.update(hashlib.sha256(source.read_bytes()).digest())
    return digest.hexdigest()[:12]


def key_of(problem: Problem) -> dict[str, Any]:
    """The default latency is left out, so a command finds the entries that it stored before links had one."""
    latency_us = problem.link.modelled_latency_us
    return {
        **({} if latency_us in (None, DEFAULT_LATENCY_US) else {"link_latency_us": latency_us}),
        "op": problem.op,
        **problem.shape._asdict(),
        **({"experts": problem.experts.total, "top_k": problem.experts.top_k} if problem.experts else {}),
        "dtype": problem.dtype,
        "world": problem.world,
        "placement": problem.placement,
        "link": problem.link.name,
        "link_bytes_per_s": problem.link.rate_limited_bytes_per_s and float(problem.link.rate_limited_bytes_per_s),
        "nodes": problem.link.nodes,
        "inter_bytes_per_s": problem.link.inter_bytes_per_s,
        "device": problem.device.name,
        "sm_count": problem.device.sm_count,
        "kernel_version": kernel_version(),
    }


def _path_of(problem: Problem) -> Path:
    digest = hashlib.sha256(json.dumps(key_of(problem), sort_keys=True).encode()).hexdigest()
    return cache_folder() / f"{problem.op}-{problem.shape}-{digest[:16]}.json"


def store_winner(problem: Problem, winner: Winner, warn: Warn) -> bool:
    """False if the cache cannot be written."""
    path, entry = _path_of(problem), {"format": CACHE_FORMAT, "key": key_of(problem), **winner._asdict()}
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, json.dumps(entry, indent=2).encode() + b"\n", overwrite=True)
    except (OSError, AggError) as error:
        reason = f"Cannot make {path.parent}: {error.strerror}." if isinstance(error, OSError) else error
        warn(f"The winner for {problem.shape} is not cached. {reason} Set XDG_CACHE_HOME to another folder.")
        return False
    return True


def look_up(problem: Problem, warn: Warn) -> Winner | None:
    path = _path_of(problem)
    if not os.path.exists(path):
        return None
    if not os.access(path, os.R_OK):
        warn(f"The tuning cache's {path} is not readable, and is ignored.")
        return None
    try:
        entry = json.loads(read_text(path, "cache entry"))
        if entry["format"] > CACHE_FORMAT:
            warn(f"The tuning cache's {path} is from a newer agg, and is ignored.")
            return None
        if entry["key"] != key_of(problem):
            raise BadInput("it is for another GPU, shape or kernel")
        options = given_for(KernelOptions(**without_idle_count(entry["options"])), problem.device.arch)
        problem.check(fill_options(problem, as_given(options)))
        return Winner(
            options, [name for name in options if name in entry["searched"]], entry.get("unfused") is True
        )
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        reason = str(error).partition(". ")[0] if isinstance(error, BadInput) else "it is not a whole entry"
        warn(f"The tuning cache's {path} is damaged ({reason}), and {_set_aside(path)}. agg tune makes a new one.")
        return None


def _set_aside(path: Path) -> str:
    aside = path.with_suffix(".damaged")
    try:
        path.replace(aside)
    except OSError:
        return "is ignored"
    return f"was set aside as {aside.name}"
