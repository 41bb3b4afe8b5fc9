"""One rank of many in this process: in Triton's interpreter, or on the GPU under scripts/gpu_check.sh."""

from dataclasses import replace

import torch

from agg.benchmark.placements.solo import SoloFabric
from agg.benchmark.plan.links import choose_link
from agg.comm.bootstrap import Bootstrap
from agg.comm.symmetric import Symmetric
from agg.comm.topology import describe_gpu
from agg.config.device import NOMINAL_H100
from agg.config.options import LaunchOptions
from agg.kernels.protocol.instructions import INTERPRETED
from agg.ops.ag_gemm.launch import all_gather_gemm
from agg.ops.workspace import Workspace

DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
# Few enough to interpret quickly. A GPU runs all of its own.
SPEC = replace(NOMINAL_H100, sm_count=5) if INTERPRETED else describe_gpu(0)
OPTIONS = LaunchOptions(
    num_comm_sms=2, num_intra_comm_sms=0, rejoin=True, chunk_kib=64,
    block_m=64, block_n=128, block_k=128, group_m=2, num_stages=3, num_warps=4,
)  # fmt: skip


class AnyRank(SoloFabric):
    """Solo, but as any rank. The peer with the local index `silent` never posts."""

    def __init__(self, world, rank=0, link="hbm", timeout_s=20.0, silent=None, nodes=1):
        link = replace(choose_link("solo", link), nodes=nodes)
        super().__init__(Bootstrap(rank, 1, timeout_s, None), world, link, DEVICE, SPEC)
        self._silent, self._nowhere = silent, torch.zeros(1024, dtype=torch.int32, device=DEVICE)

    def allocate(self, size_bytes):
        buffer = super().allocate(size_bytes)
        return Symmetric(buffer.local, buffer.addresses.roll(self.local_rank), buffer.mapped)

    def signal_pad(self):
        signal_pad = super().signal_pad()
        if self._silent is not None:
            signal_pad.addresses[self._silent] = self._nowhere.data_ptr()
        return signal_pad


def integers(rows, columns, dtype=torch.bfloat16):
    """Sparse and small, so that every product of two of these is exact in 16 bits."""
    values = torch.randint(-1, 2, (rows, columns)) * (torch.rand(rows, columns) < min(1, 16 / columns**0.5))
    return values.to(DEVICE, dtype)


def make_workspace(world, rows_per_rank, k, dtype=torch.bfloat16, **fabric):
    return Workspace(AnyRank(world, **fabric), world * rows_per_rank, k, dtype)


def offer(workspace, a):
    """Give the peers their rows of `a`, poison the gathered buffer, and return this rank's shard."""
    fabric = workspace.fabric
    theirs = a.clone()
    theirs.chunk(fabric.world)[fabric.rank].fill_(torch.nan)
    fabric.emulate_peers(workspace.buffer, theirs)
    workspace.gathered(workspace.max_rows).fill_(torch.nan)
    return a.chunk(fabric.world)[fabric.rank].clone()


def run_fused(workspace, a, weight, **options):
    out = torch.full((len(a), len(weight)), torch.nan, dtype=a.dtype, device=DEVICE)
    all_gather_gemm(offer(workspace, a), weight, out, workspace, replace(OPTIONS, **options))
    return out


def assert_exact(workspace, rows_per_rank, n, **options):
    a = integers(workspace.fabric.world * rows_per_rank, workspace.k, workspace.dtype)
    weight = integers(n, workspace.k, workspace.dtype)
    out = run_fused(workspace, a, weight, **options)
    workspace.fabric.synchronize()
    assert torch.equal(workspace.gathered(len(a)), a)
    assert torch.equal(out.double(), a.double() @ weight.double().T)


def scatter_workspace(world, rows_per_rank, n, dtype=torch.bfloat16, **fabric):
    return Workspace(AnyRank(world, **fabric), world * rows_per_rank, n, dtype, n)
