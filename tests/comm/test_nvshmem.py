"""Starting NVSHMEM, against a stand-in for nvshmem4py."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from agg.comm.bootstrap import Bootstrap
from agg.comm.nvshmem import NvshmemFabric
from agg.config.device import NOMINAL_H100
from agg.config.links import Link
from agg.errors import AggError


def start(monkeypatch, status):
    nvshmem = MagicMock()
    nvshmem.core.get_unique_id.return_value = SimpleNamespace(_data=np.zeros(128, np.uint8))
    nvshmem.core.my_pe.return_value, nvshmem.core.n_pes.return_value = 0, 1
    nvshmem.bindings.init_status.return_value = status
    modules = {"nvshmem": nvshmem, "nvshmem.core": nvshmem.core, "nvshmem.bindings": nvshmem.bindings}
    for name, module in (modules | {"cuda.core": MagicMock()}).items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return NvshmemFabric(Bootstrap.alone(1), "shared", Link("none"), torch.device("cpu"), NOMINAL_H100)


@pytest.mark.parametrize("status", [0, 1, 2**31 - 1])
def test_a_start_that_fails_without_an_error_is_noticed(monkeypatch, status):
    with pytest.raises(
        AggError, match=f"NVSHMEM did not start on rank 0: .* status is {status}. Set NVSHMEM_DEBUG"
    ):
        start(monkeypatch, status)


@pytest.mark.parametrize("status", [2, 3, 4])
def test_it_may_run_with_one_process_on_a_gpu_or_several(monkeypatch, status):
    assert start(monkeypatch, status).world == 1
