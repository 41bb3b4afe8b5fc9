from dataclasses import replace

import pytest
import torch.distributed as dist

import agg
from agg.api.workspace import by_handle
from agg.kernels.protocol.instructions import INTERPRETED
from tests.one_rank import DEVICE


@pytest.fixture
def alone(monkeypatch):
    """A process group of this one rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def workspace(alone):
    with agg.Workspace(max_rows=16, k=16, n=24, device=DEVICE) as workspace:
        if INTERPRETED:  # few CTAs interpret quickly
            fabric = by_handle(workspace._handle).buffers.fabric
            fabric.spec = replace(fabric.spec, sm_count=4)
        yield workspace
