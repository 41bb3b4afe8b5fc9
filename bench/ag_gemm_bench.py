"""agg's sweep under the flags of mKernel's all-gather + GEMM benchmark. See docs/mkernel.md.

torchrun --nproc-per-node 8 bench/ag_gemm_bench.py --mode bench --save-json run.json
"""

import argparse
import sys

from agg.cli.main import run_command
from agg.cli.mkernel import run_bench

# Communication SMs for these sizes. Every other size gets --num-comm-sms, wherever it stands in the sweep.
SMS_PER_SHAPE = {4096: 8, 8192: 8, 16384: 8, 24576: 8}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="AG_GEMM_INTRA_OVERRIDE_<M>=J sets --num-intra-comm-sms for size M alone.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    flag = parser.add_argument
    flag("--mode", type=str.lower, choices=("check", "bench"), default="bench", help="check does not time")
    flag("--shapes", default="4096,8192,16384,24576,32768", help="M = K = S and N = S / world (%(default)s)")
    flag("--warmup", type=int, help="untimed calls (until the clock is steady)")
    flag("--iters", type=int, help="timed calls (until the median is tight)")
    flag("--num-comm-sms", default="64", help="SMs that copy, or auto, where SMS_PER_SHAPE is silent (64)")
    flag("--num-intra-comm-sms", default="0", help="of those, the SMs for peers in this node (0: left to agg)")
    flag("--node-idx", type=int, help="this node's index, which must be torchrun's")
    flag("--save-json", metavar="FILE", help="merge the times into this file, by size")
    flag("--compare-to", metavar="FILE", help="fail a size that is over 5%% slower than in this file, or not in it")
    flag("--placement", default="auto", help="auto, gpus, shared, solo or cpu (auto)")
    flag("--max-clock-mhz", metavar="N", help="the GPU's maximum SM clock (read from the GPU)")
    return parser.parse_args()


if __name__ == "__main__":
    run_command(lambda: sys.exit(run_bench(parse_flags(), SMS_PER_SHAPE)))
