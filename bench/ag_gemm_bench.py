"""agg's sweep under the flags of mKernel's all-gather + GEMM benchmark. See docs/mkernel.md.

torchrun --nproc-per-node 8 bench/ag_gemm_bench.py --mode bench --save-json run.json
"""

import argparse
import sys

from agg.cli.main import run_command
from agg.cli.mkernel import bench_parser, run_bench

# Communication SMs for these sizes. Every other size gets --num-comm-sms, wherever it stands in the sweep.
SMS_PER_SHAPE = {4096: 8, 8192: 8, 16384: 8, 24576: 8}


def parse_flags() -> argparse.Namespace:
    parser = bench_parser(__doc__, "ag-gemm", "4096,8192,16384,24576,32768")
    parser.epilog = "AG_GEMM_INTRA_OVERRIDE_<M>=J sets --num-intra-comm-sms for size M alone."
    flag = parser.add_argument
    flag("--num-comm-sms", default="64", help="SMs that copy, or auto, where SMS_PER_SHAPE is silent (64)")
    flag("--num-intra-comm-sms", default="0", help="of those, the SMs for peers in this node (0: left to agg)")
    return parser.parse_args()


if __name__ == "__main__":
    run_command(lambda: sys.exit(run_bench(parse_flags(), SMS_PER_SHAPE)))
