"""Making and closing the public workspace."""

import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from cuda.bindings.driver import CUcontext

import agg
from agg.comm import driver as cuda
from agg.comm import process_group as users
from agg.comm.bootstrap import Bootstrap
from agg.comm.host_memory import InterpretingFabric
from agg.comm.process_group import count_nodes
from agg.config.links import Link
from agg.errors import BadInput
from tests.commands import FEW_SMS, run, torchrun
from tests.one_rank import integers


@pytest.mark.parametrize("operator", [agg.all_gather_matmul, agg.matmul_reduce_scatter])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_closed_workspace_is_refused(workspace, operator, recorded):
    workspace.close()
    with pytest.raises(ValueError, match="workspace is closed"):
        operator(integers(4, 16).requires_grad_(recorded), integers(16, 16), workspace)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"max_rows": 0}, "max_rows"),
        ({"k": 12}, "k cannot be 12"),
        ({"n": "8"}, "n cannot"),
        ({"dtype": torch.float32}, "float32"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": None}, "timeout cannot be None"),
        ({"device": "meta"}, "device"),
        ({"device": "gpu"}, "device cannot be 'gpu'"),
        ({"device": 99}, "device"),
    ],
)
def test_a_bad_workspace_is_refused_by_name(alone, change, said):
    with pytest.raises(ValueError, match=said):
        agg.Workspace(**{"max_rows": 8, "k": 8} | change)


def test_a_workspace_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        agg.Workspace(max_rows=8, k=8)


def test_a_groups_nodes_follow_from_its_ranks_machines():
    assert [count_nodes(list(machines)) for machines in ("aaaa", "aabb", "abcd")] == [1, 2, 4]
    for machines in ("abab", "aaab"):
        with pytest.raises(BadInput, match="node by node"):
            count_nodes(list(machines))


@pytest.mark.parametrize(("one_machine", "expected"), [(True, ["start"]), (False, ["start", "close"] * 2)])
def test_workspaces_on_a_gpu_share_nvshmem_and_no_timeout_or_alarm(alone, monkeypatch, one_machine, expected):
    events = []

    class StandIn(InterpretingFabric):
        placement = "gpus"

        def close(self):
            events.append("close")

    def start(kind, bootstrap, device):
        events.append("start")
        return StandIn(bootstrap, Link("none"))

    def join(group, timeout_s):
        return users.join_group(group, users.meet_group(group, timeout_s), torch.device("cuda"), {})

    monkeypatch.setattr(users, "_on_gpus", start)
    monkeypatch.setattr(users, "NvshmemFabric", StandIn)
    monkeypatch.setattr(users, "serves_any_group", lambda device: False)
    monkeypatch.setattr(users, "_NVSHMEM", users._Nvshmem())
    monkeypatch.setattr(Bootstrap, "on_one_machine", one_machine)
    monkeypatch.setattr(Bootstrap, "require_one_machine", lambda *arguments: None)
    first, second = join(dist.group.WORLD, 1), join(dist.group.WORLD, 2)
    assert [fabric.abort_flag.timeout_ms for fabric in (first, second)] == [1000, 2000]
    users.leave_group(first)
    assert events == ["start"]
    users.leave_group(second)
    users.leave_group(join(dist.new_group([0]), 1))
    assert events == expected
    monkeypatch.setattr(dist, "get_process_group_ranks", lambda group: [3])
    with pytest.raises(ValueError, match=r"one group in a process, and was started for ranks \[0\]"):
        join(dist.group.WORLD, 1)


@pytest.mark.parametrize(("current", "made_current"), [(0, [103]), (7, [])])
def test_a_thread_without_a_context_gets_its_gpus_primary_one(monkeypatch, current, made_current):
    contexts = []
    driver = SimpleNamespace(
        cuCtxGetCurrent=lambda: (0, CUcontext(current or 0)),
        cuDeviceGet=lambda index: (0, index),
        cuDevicePrimaryCtxRetain=lambda device: (0, CUcontext(100 + device)),
        cuCtxSetCurrent=lambda context: contexts.append(int(context)) or (0,),
    )
    monkeypatch.setattr(cuda, "_THREAD", threading.local())
    monkeypatch.setattr(cuda, "driver", driver)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 3, raising=False)
    cuda.bind_thread(torch.device("cuda", 3))
    assert contexts == made_current
    with pytest.raises(ValueError, match="on cuda:2, and the current GPU is 3"):
        cuda.bind_thread(torch.device("cuda", 2))


@pytest.mark.slow
def test_a_program_that_never_closes_its_second_workspace_ends_well(tmp_path):
    program = tmp_path / "unclosed.py"
    program.write_text(
        "import torch, agg\n"
        "torch.distributed.init_process_group('gloo')\n"
        "agg.Workspace(max_rows=2, k=8).close()\n"
        "workspace = agg.Workspace(max_rows=2, k=8)\n"
        "ones = torch.ones(8, 8, dtype=workspace.dtype, device=workspace.device)\n"
        "assert (agg.all_gather_matmul(ones[:1], ones, workspace) == 8).all()\n"
        "torch.distributed.barrier()\n"
        "torch.distributed.destroy_process_group()\n"
    )
    done = run([*torchrun(2), program], tmp_path, afresh=True, GLOO_SOCKET_IFNAME="lo", **FEW_SMS)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
