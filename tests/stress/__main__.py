"""`python -m tests.stress` runs the protocol under random delays, and exits with 1 if any element was wrong."""

import argparse
import sys

from agg.benchmark.plan.request import make_job
from agg.benchmark.plan.settings import Settings
from agg.benchmark.sweep.start import launch
from agg.cli.main import run_command
from agg.comm.topology import count_gpus
from tests.stress.order import GUARDS, OPERATORS, Stress, load_driver

_TRUTHS = {"true": True, "false": False}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--placement", default="cpu", choices=["cpu", "shared", "gpus"])
parser.add_argument("--world", type=int, default=4)
parser.add_argument("--nodes", type=int, default=1)
parser.add_argument("--calls", type=int, default=16)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--timeout", type=float, default=60)
parser.add_argument("--without", choices=list(GUARDS), help="remove a wait, which must then give wrong results")
parser.add_argument("--absent", type=int, metavar="RANK", help="this rank never launches")
parser.add_argument("--op", nargs="+", choices=OPERATORS, help="by default all that run on this many nodes")
parser.add_argument("--option", action="append", default=[], metavar="NAME=VALUE", help="fix a kernel option")
parser.add_argument("--backends", nargs="+", default=[], help="rank r takes the rth, and round again")
flags = parser.parse_args()


def main():
    settings = Settings(placement=flags.placement, world=flags.world, nodes=flags.nodes, timeout=flags.timeout)
    job, _ = make_job(settings, {}, count_gpus)
    operators = flags.op or (
        "ag-gemm",
        "ag-gemm",
        "gather",
        *(("gemm-rs", "gemm-rs", "gemm-ar", "gemm-ar", "moe", "chosen-rows") * (flags.nodes == 1)),
    )
    pairs = (option.partition("=") for option in flags.option)
    options = {name: int(text) if text.isdigit() else _TRUTHS.get(text, text) for name, _, text in pairs}
    order = flags.calls, flags.seed, flags.without, flags.absent, tuple(operators), options, tuple(flags.backends)
    sys.exit(launch(Stress(job, *order), load_driver))


run_command(main)
