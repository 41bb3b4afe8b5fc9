"""One rank of many in this process: in Triton's interpreter, or on the GPU under scripts/gpu_check.sh."""

from dataclasses import replace

import torch

from agg.benchmark.placements.solo import SoloFabric
from agg.benchmark.plan.links import choose_link
from agg.comm.bootstrap import Bootstrap
from agg.comm.topology import describe_gpu
from agg.config.device import NOMINAL_H100
from agg.config.exchange_layout import BUFFERS, Peer, State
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
    """Solo, but as any rank."""

    def __init__(self, world, rank=0, link="hbm", timeout_s=20.0, nodes=1, latency_us=0.0):
        link = replace(choose_link("solo", link), nodes=nodes, latency_us=latency_us)
        super().__init__(Bootstrap(rank, 1, timeout_s, None), world, link, DEVICE, SPEC)


def silence(workspace, peer):
    """The peer with this local index never begins a call, and none of its flags arrive."""
    size = len(workspace.flags[0]) + len(workspace.inboxes[0]) + 64
    workspace.nowhere = torch.zeros(size, dtype=torch.int32, device=DEVICE)
    workspace.peers[BUFFERS:, peer, Peer.DATA] = workspace.nowhere.data_ptr()
    workspace.peers[:, peer, Peer.FLAGS : Peer.STARTED + 1] = workspace.nowhere.data_ptr()
    return workspace


def set_epoch(workspace, epoch):
    """As if the ranks had made that many calls."""
    workspace.state[State.EPOCH.value] = epoch
    workspace.started.fill_(epoch)
    workspace.turn.buffer = epoch % 2


def poison(workspace):
    for buffer in workspace.buffers:
        buffer.fill_(255)


def integers(rows, columns, dtype=torch.bfloat16):
    """Sparse and small, so that every product of two of these is exact in 16 bits."""
    values = torch.randint(-1, 2, (rows, columns)) * (torch.rand(rows, columns) < min(1, 16 / columns**0.5))
    return values.to(DEVICE, dtype)


def make_workspace(world, rows_per_rank, k, dtype=torch.bfloat16, **fabric):
    return Workspace(AnyRank(world, **fabric), world * rows_per_rank, k, dtype)


def offer(workspace, a):
    """Give the peers their rows of `a`, poison the buffers, and return this rank's shard."""
    fabric = workspace.fabric
    theirs = a.clone()
    theirs.chunk(fabric.world)[fabric.rank].fill_(torch.nan)
    fabric.emulate_peers(workspace.buffer, theirs)
    poison(workspace)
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
    return Workspace(AnyRank(world, **fabric), world * rows_per_rank, n, dtype, n, scatters_fp8=True)
