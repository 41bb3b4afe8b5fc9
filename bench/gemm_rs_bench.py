"""agg's sweep under the flags of mKernel's GEMM + reduce-scatter benchmark. See docs/mkernel.md.

torchrun --nproc-per-node 8 bench/gemm_rs_bench.py --mode bench --save-json run.json
"""

import sys

from agg.cli.main import run_command
from agg.cli.mkernel import bench_parser, run_bench

parser = bench_parser(__doc__, "gemm-rs", "2048,4096,8192,16384,32768")
parser.add_argument("--num-comm-sms", default="auto", help="SMs that add up the partial sums, or auto (auto)")

if __name__ == "__main__":
    run_command(lambda: sys.exit(run_bench(parser.parse_args(), {})))
