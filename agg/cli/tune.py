"""agg tune"""

import math
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from agg.benchmark.plan.job import Job, is_tunable
from agg.benchmark.plan.placement import Torchrun
from agg.benchmark.plan.request import make_job
from agg.benchmark.plan.settings import ENVIRONMENT_PREFIX, Settings
from agg.benchmark.records.devices import read_devices
from agg.benchmark.records.invocation import describe_invocation
from agg.benchmark.report.console import print_warning
from agg.benchmark.tune import start
from agg.benchmark.tune.journal import TuningFile
from agg.benchmark.tune.order import TuneOrder
from agg.benchmark.tune.space import Space, read_space
from agg.cli import flags
from agg.cli.numbers import seconds
from agg.comm.topology import count_gpus, describe_gpu
from agg.config.device import NOMINAL_H100, DeviceSpec, nominal_device
from agg.errors import BadInput
from agg.files import check_not_input
from agg.ops.registry import DEFAULT_OP, OPERATORS


def tune(
    shapes: flags.Shapes = None,
    model: flags.Model = None,
    tokens: flags.Tokens = None,
    world: flags.World = None,
    out: Annotated[Path, Option(metavar="FILE", help="Lists every variant. An interrupted search resumes from it.")] = Path("tuned.json"),
    op: Annotated[str | None, Option(metavar="NAME", help=f"One of {', '.join(name for name, operator in OPERATORS.items() if is_tunable(operator))}. Default: {DEFAULT_OP}.")] = None,
    dtype: flags.Dtype = None,
    placement: flags.Placement = None,
    link: flags.Link = None,
    link_latency: flags.LinkLatency = None,
    nodes: flags.Nodes = None,
    inter_link: flags.InterLink = None,
    space: Annotated[Path | None, Option(metavar="FILE.toml", help="Lists of values to cross in place of the default search, as in num_stages = [3, 4, 5].")] = None,
    budget: Annotated[float | None, Option(parser=seconds, metavar="SECONDS", help="For all shapes together, once the workers have started. Default: no limit.")] = None,
    compile_only: Annotated[bool, Option("--compile-only", help="Compile the variants and time none. Needs no GPU.")] = False,
    arch: Annotated[list[str] | None, Option(metavar="LIST", help="Compile only, for these architectures, as in sm_90.")] = None,
    devices: Annotated[Path | None, Option(metavar="FILE", help="Compile only, for the GPUs in a listing from agg list devices --json.")] = None,
    timeout: flags.Timeout = None,
    resume: Annotated[bool, Option("--resume", help="Also go on with a search that ran out of budget.")] = False,
    force: Annotated[bool, Option("--force", help="Overwrite --out and start again.")] = False,
) -> None:  # fmt: skip
    """Search the kernel's options, and cache the winners."""
    if shapes is None and model is None:
        raise BadInput("agg tune needs shapes. Give them, as in --shapes 8192x7168x8192 or --model llama3-70b.")
    if resume and force:
        raise BadInput("--resume goes on with --out, and --force overwrites it. Keep one.")
    if budget is not None and not 0 < budget < math.inf:
        raise BadInput(f"--budget cannot be {budget:g}. Use a positive number of seconds.")
    targets = _targets(flags.items(arch), devices, compile_only)
    searched = read_space(space) if space else Space()
    for source, what in (
        (space, "search space"),
        (devices, "device listing"),
        (link, "link's log"),
        (model, "model's config"),
    ):
        if source and os.path.exists(source):
            check_not_input(out, Path(source), what)
    settings = Settings(
        op=op, dtype=dtype, placement=placement, link=link, world=world, timeout=timeout, tuned=False,
        shapes=flags.items(shapes), model=model, tokens=flags.items(tokens), nodes=nodes, inter_link=inter_link,
        link_latency=link_latency, notes=flags.notes(shapes=shapes, tokens=tokens),
    )  # fmt: skip
    invocation = describe_invocation(["agg", *sys.argv[1:]], os.environ)
    order = TuneOrder(
        _job(settings, bool(targets)), TuningFile(out, force, resume), searched, budget or math.inf, invocation
    )
    raise typer.Exit(start.compile_only(order, targets) if targets else start.start_tuning(order))


def _targets(archs: list[str] | None, listing: Path | None, compile_only: bool) -> list[DeviceSpec]:
    """The GPUs to compile for, or none for a search that times its variants."""
    if archs == []:
        raise BadInput("The list of architectures is empty. Name one, as in --arch sm_90.")
    targets = [*map(nominal_device, archs or []), *(read_devices(listing) if listing else [])]
    if compile_only and not targets:
        targets = [describe_gpu(0) or NOMINAL_H100]
    if targets and Torchrun.detect(os.environ):
        raise BadInput("Compiling alone needs no workers. Run it without torchrun.")
    return list(dict.fromkeys(targets))


def _job(settings: Settings, compiles_only: bool) -> Job:
    """The base is the default, so no variable overrides it. A shape is searched once."""
    operator = OPERATORS.get((settings.op or "").strip().lower())
    if operator and operator.has_experts:
        raise BadInput(
            f"agg tune does not search --op {settings.op}, whose best options depend on the routing. Sweep them "
            f"with yours, as in agg sweep --op {operator.name} --routing zipf:1 --option block_m=64,128."
        )
    if operator and not operator.gemm:
        raise BadInput(f"--op {settings.op} has nothing to tune. Sweep its SM count with agg sweep.")
    environ = {name: value for name, value in os.environ.items() if not name.startswith(ENVIRONMENT_PREFIX)}
    job, warnings = make_job(settings, environ, (lambda: max(1, count_gpus())) if compiles_only else count_gpus)
    torchrun = Torchrun.detect(os.environ)
    if not torchrun or torchrun.rank == 0:
        for warning in warnings:
            print_warning(warning)
    first_rows = {row.shape: row for row in reversed(job.rows)}
    return replace(job, rows=tuple(row for row in job.rows if first_rows[row.shape] is row), impls=("fused",))
