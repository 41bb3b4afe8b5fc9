"""agg's sweep under the flags of mKernel's GEMM + all-reduce benchmark. See docs/mkernel.md.

torchrun --nproc-per-node 8 bench/gemm_ar_bench.py --mode bench --save-json run.json
"""

import sys

from agg.cli.main import run_command
from agg.cli.mkernel import bench_parser, run_bench

parser = bench_parser(__doc__, "gemm-ar", "2048,4096,8192,16384,32768")
parser.add_argument("--num-comm-sms", default="64", help="SMs that add up and pass on the sums, or auto (64)")

if __name__ == "__main__":
    run_command(lambda: sys.exit(run_bench(parser.parse_args(), {})))
