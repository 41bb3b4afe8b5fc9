"""A torchrun worker for `gpus` whose ranks share a GPU, which NCCL accepts if each claims a host of its own."""

import os

os.environ |= {"NCCL_HOSTID": f"host-{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo", "TRITON_INTERPRET": "0"}

from dataclasses import replace

from agg.benchmark.placements.gpus import GpusFabric
from agg.benchmark.placements.shared import take_share
from agg.cli.main import main

GpusFabric.shares_device = True
GpusFabric._take_gpu = lambda self, job, bootstrap: take_share(replace(job, placement="shared"), bootstrap)
main()
