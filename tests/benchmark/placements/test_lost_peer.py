"""A peer that has gone is reported in a sentence, wherever its absence is met."""

import os

import pytest
import torch
import torch.distributed as dist

from agg.benchmark.placements import collectives as groups
from agg.benchmark.placements.cpu import CpuFabric
from agg.benchmark.plan.request import make_job
from agg.benchmark.plan.settings import Settings
from agg.comm.bootstrap import Bootstrap
from agg.errors import AggError


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    monkeypatch.setattr(Bootstrap, "on_one_machine", True)


def test_a_peer_that_never_joins_the_process_group(monkeypatch):
    monkeypatch.setattr(groups, "START_GRACE_S", 0)
    with pytest.raises(AggError, match=r"^Starting gloo failed on rank 0: [^\n]*$"):
        groups.start_group(Bootstrap(0, 2, 0.2, dist.HashStore()), torch.device("cpu"))


def test_a_peer_that_goes_between_offering_its_buffer_and_the_mapping(monkeypatch):
    monkeypatch.setattr("agg.benchmark.placements.cpu.start_group", lambda bootstrap, device: None)
    job, _ = make_job(Settings(placement="cpu", world=2), {}, lambda: 0)
    bootstrap = Bootstrap(0, 2, 60, None)
    monkeypatch.setattr(bootstrap, "exchange", lambda path, what: [path, f"/proc/{os.getpid()}/fd/999999"])
    with pytest.raises(AggError, match="cannot map rank 1's buffer: that rank has stopped"):
        CpuFabric(job, bootstrap).allocate(64)
