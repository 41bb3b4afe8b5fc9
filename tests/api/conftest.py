from dataclasses import replace

import pytest
import torch.distributed as dist

import agg
from agg.kernels.instructions import INTERPRETED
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
            workspace._buffers.fabric.spec = replace(workspace._buffers.fabric.spec, sm_count=4)
        yield workspace
