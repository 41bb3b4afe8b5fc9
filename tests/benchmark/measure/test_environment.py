"""What is recorded of the ranks and their GPUs."""

import json
import socket
from types import SimpleNamespace

import torch

from agg.benchmark.measure.environment import describe
from agg.benchmark.measure.monitor import Monitor
from agg.benchmark.placements.nvml import NvmlGpu
from agg.comm.topology import gpu_identity
from agg.config.device import NOMINAL_H100
from agg.config.links import Link
from tests.benchmark.placements.stand_ins import PCI_IDS, UUIDS, stand_in_cuda, stand_in_nvml
from tests.comm.ranks import on_ranks
from tests.commands import wait_for


def described(record_hosts=False):
    def body(bootstrap):
        device = torch.device("cuda", bootstrap.rank)
        fabric = SimpleNamespace(
            bootstrap=bootstrap, device=device, spec=NOMINAL_H100, link=Link("p2p"), versions=dict
        )
        return describe(fabric, record_hosts)

    return on_ranks(2, body)[0]


def test_each_rank_has_its_node_its_pci_id_and_its_paths_but_no_name(monkeypatch):
    stand_in_cuda(monkeypatch)
    stand_in_nvml(
        monkeypatch,
        NvLinkState=lambda gpu, link: link < 12,
        P2PStatus=lambda gpu, other, kind: 0,
        MaxPcieLinkGeneration=lambda gpu: 5,
        CurrPcieLinkWidth=lambda gpu: 16,
        EnforcedPowerLimit=lambda gpu: 700_000,
    )
    environment = described()
    assert environment["ranks"][1] == {
        **{"rank": 1, "node": 0, "pci_id": PCI_IDS[1], "pcie": "gen5 x16", "nvlinks": 12},
        **{"power_limit_w": 700, "paths": ["NVLink", "same GPU"]},
    }
    assert UUIDS[0] not in json.dumps(environment)


def test_host_names_are_recorded_on_request_and_a_silent_nvml_stops_nothing(monkeypatch):
    stand_in_cuda(monkeypatch)
    stand_in_nvml(monkeypatch)
    first, _ = described(record_hosts=True)["ranks"]
    assert (first["host"], first["paths"]) == (socket.gethostname(), ["same GPU", "unknown"])


def test_readings_keep_what_nvml_gives_and_leave_out_what_it_does_not(monkeypatch):
    stand_in_cuda(monkeypatch)
    idle_and_power_cap = 0x5
    stand_in_nvml(
        monkeypatch, PowerUsage=lambda gpu: 698_500, CurrentClocksEventReasons=lambda gpu: idle_and_power_cap
    )
    monitor = Monitor(NvmlGpu.find(gpu_identity(0)))
    with monitor.watching():
        wait_for(monitor.state, "a reading")
    assert monitor.state() == {"power_w": 698.5, "throttle_reasons": ["power cap"]}


def test_a_gpu_of_which_nvml_says_nothing_is_not_called_unthrottled_or_without_nvlink(monkeypatch):
    stand_in_cuda(monkeypatch)
    stand_in_nvml(monkeypatch)
    monitor = Monitor(NvmlGpu.find(gpu_identity(0)))
    monitor.read()
    assert (monitor.state(), "nvlinks" in described()["ranks"][0]) == ({}, False)
