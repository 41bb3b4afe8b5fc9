"""agg's sweep under the flags of mKernel's dispatch + grouped GEMM benchmark. See docs/mkernel.md.

torchrun --nproc-per-node 8 bench/dispatch_gemm_bench.py --mode bench --save-json run.json
"""

import sys

from agg.cli.main import run_command
from agg.cli.mkernel import experts_parser, run_bench

parser = experts_parser(__doc__, "dispatch-gemm")

if __name__ == "__main__":
    run_command(lambda: sys.exit(run_bench(parser.parse_args(), {})))
