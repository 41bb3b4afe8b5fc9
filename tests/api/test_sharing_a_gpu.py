"""Several workspaces in one process: their SMs, their streams and their groups."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import agg
from agg.api.runtime.streams import SharedGpu
from agg.api.workspace import by_handle
from agg.comm import process_group
from agg.comm.host_memory import InterpretingFabric
from agg.comm.nvshmem import NvshmemFabric
from agg.comm.torch_symmetric import RenumberedStore, TorchSymmetricFabric
from agg.config.links import Link
from tests.commands import run, torchrun
from tests.one_rank import DEVICE, integers


@pytest.mark.parametrize("function", [agg.all_gather_matmul, agg.matmul_reduce_scatter])
def test_a_call_takes_no_more_than_max_sms(alone, function):
    a, weight = integers(4, 16), integers(16, 16)
    with agg.Workspace(max_rows=4, k=16, device=DEVICE, max_sms=3) as workspace:
        assert torch.equal(function(a, weight, workspace), a @ weight.T)
        launched = by_handle(workspace._handle).buffers.launched()
    assert launched.comm_ctas + launched.compute_ctas == 3


@pytest.mark.parametrize("max_sms", [1, 0, "8", 2.0])
def test_a_bad_max_sms_is_refused(alone, max_sms):
    with pytest.raises(ValueError, match=r"max_sms cannot be .* from 2 up"):
        agg.Workspace(max_rows=4, k=16, max_sms=max_sms)


def test_calls_wait_for_other_streams_only_while_the_workspaces_do_not_fit_at_once(monkeypatch):
    gpu, waits = SharedGpu(132), []

    def call_on(name, capturing=False):
        stream = SimpleNamespace(name=name, wait_stream=lambda earlier: waits.append((name, earlier.name)))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
        gpu.enter(name)

    gpu.free_sms -= 66 + 66
    for name in (1, 2, 1):
        call_on(name)
    assert waits == []
    gpu.free_sms -= 2
    call_on(4, capturing=True)
    for name in (3, 3, 1):
        call_on(name)
    assert waits == [(3, 1), (3, 2), (1, 3)]


def test_ranks_whose_processes_have_counted_differently_meet_in_a_rendezvous():
    shared = dist.HashStore()
    first, second = RenumberedStore(shared, 0.01), RenumberedStore(shared, 0.01)
    for step in range(2):
        first.set(f"CUDASymmetricMemory/{step}/0", f"first {step}")
        second.set(f"CUDASymmetricMemory/{step + 19}/1", f"second {step}")
    assert first.get("CUDASymmetricMemory/1/1") == b"second 1"
    assert dist.Store.multi_get(second, ["CUDASymmetricMemory/19/0"]) == [b"first 0"]
    with pytest.raises(RuntimeError, match="imeout"):
        first.get("CUDASymmetricMemory/2/1")


@pytest.mark.parametrize(("any_group", "started"), [(True, [TorchSymmetricFabric]), (False, [NvshmemFabric])])
def test_one_machine_needs_nvshmem_only_where_pytorch_has_another_allocator(alone, monkeypatch, any_group, started):
    kinds = []

    def start(kind, bootstrap, device):
        kinds.append(kind)
        return InterpretingFabric(bootstrap, Link("none"))

    patches = {"_on_gpus": start, "serves_any_group": lambda device: any_group, "_IN_NODE": {}}
    for name, value in {**patches, "_NVSHMEM": process_group._Nvshmem()}.items():
        monkeypatch.setattr(process_group, name, value)
    for timeout_s in (1, 2):
        bootstrap = process_group.meet_group(dist.group.WORLD, timeout_s)
        fabric = process_group.join_group(dist.group.WORLD, bootstrap, torch.device("cuda"), {})
        assert fabric.abort_flag.timeout_ms == 1000 * timeout_s
    assert kinds == started


@pytest.mark.gpu
@pytest.mark.slow
def test_on_gpus_several_groups_two_streams_and_the_overlapped_gradient_work(tmp_path):
    done = run([*torchrun(3), "-m", "tests.api.workers.on_gpus", tmp_path], tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert (done.returncode, done.stdout.count(" passed")) == (0, 3), done.stdout + done.stderr
