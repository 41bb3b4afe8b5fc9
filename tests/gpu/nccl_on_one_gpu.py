"""A torchrun worker for `gpus` whose ranks share a GPU, which NCCL accepts if each claims a host of its own."""

import os

os.environ |= {"NCCL_HOSTID": f"host-{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo", "TRITON_INTERPRET": "0"}

from dataclasses import replace

from agg.cli.main import main
from agg.fabric.gpus import GpusFabric
from agg.fabric.shared import take_share

GpusFabric.shares_device = True
GpusFabric._take_gpu = lambda self, job, control: take_share(replace(job, placement="shared"), control)
main()
