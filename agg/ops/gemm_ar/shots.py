"""Where an all-reduce's shots land, which every back end must agree in."""

import torch

from agg.config.backends import ONE_SHOT
from agg.config.chunks import ceil_div
from agg.config.options import LaunchOptions
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.exchange import Exchange
from agg.kernels.protocol.signals import AbortFlag
from agg.ops.workspace import Workspace


def owner_count(workspace: Workspace, options: LaunchOptions) -> int:
    """The parts into which the rows are divided."""
    return 1 if options.algorithm == ONE_SHOT else workspace.fabric.world


def fits_inbox(workspace: Workspace, options: LaunchOptions, out: torch.Tensor) -> bool:
    """Whether the last shot does."""
    rows = workspace.fabric.world * ceil_div(len(out), owner_count(workspace, options))
    return rows * out.shape[1] * out.itemsize <= workspace.inboxes[0].nbytes


def wiring(
    workspace: Workspace, options: LaunchOptions, buffer: int, out: torch.Tensor
) -> tuple[Exchange, AbortFlag, EmulatedLink | None, Exchange, int]:
    """A kernel's first arguments: the usual ones, the last shot's view of the ranks, and 1 if that is an inbox."""
    rows = ceil_div(len(out), owner_count(workspace, options))
    inbox = fits_inbox(workspace, options, out)
    last_buffer = buffer if options.algorithm == ONE_SHOT else buffer ^ 1
    last = workspace.wiring(last_buffer, rows, scatters=True, inbox=inbox)[0]
    return *workspace.wiring(buffer, rows, scatters=True), last, int(inbox)
