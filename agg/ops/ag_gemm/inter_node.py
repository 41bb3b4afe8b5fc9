"""All-gather + GEMM between nodes on sm90: its GEMM, beside the portable gather's puts and pushes."""

from functools import partial

import torch

from agg.config.exchange_layout import State
from agg.config.options import LaunchOptions
from agg.kernels.launch import KernelCall, Launch, in_order
from agg.ops.ag_gemm.portable import push_for_tiles
from agg.ops.ag_gemm.side_work import in_stream, side_of
from agg.ops.buffer_turns import JointCall
from agg.ops.portable import gather_call
from agg.ops.workspace import Workspace


def with_gather(
    gemm: KernelCall, shard: torch.Tensor, workspace: Workspace, options: LaunchOptions, buffer: int
) -> JointCall:
    """`gemm` leaves the communication SMs free. The gather never waits for it, so either may start first."""
    roles = options.roles(workspace.fabric.nodes)
    push = push_for_tiles(shard, options, roles.comm_ctas, False, None)
    return JointCall((gather_call(workspace, buffer, roles, push), gemm), partial(_arrange, workspace))


def _arrange(workspace: Workspace, gather: Launch, gemm: Launch) -> Launch:
    """Where ranks share a GPU, waiting GEMMs could hold every SM that the gather may use, so it comes first."""
    fabric, state = workspace.fabric, workspace.state
    epoch, epoch_before = state.data_ptr() + 4 * State.EPOCH, state.narrow(0, State.EPOCH_BEFORE.value, 1)
    keep_epoch = partial(fabric.copy_from, epoch, epoch_before)
    if fabric.shares_device:
        return in_order(keep_epoch, gather, gemm)
    return in_order(keep_epoch, partial(side_of(workspace).beside, in_stream(gather, fabric.device), gemm))
