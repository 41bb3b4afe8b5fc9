import pytest
import torch.distributed as dist


@pytest.fixture
def alone(monkeypatch):
    """A process group of this one rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
