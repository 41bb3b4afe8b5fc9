"""A torchrun worker, of three, for what only GPUs can show. The ranks may share one."""

import os
import sys
import weakref

import torch
import torch.distributed as dist

import agg
from agg.api.workspace import by_handle
from tests.api.workers.harness import integers, leaf, own, run_checks, same

# Long enough that another stream's kernel takes the SMs first.
DELAY_CYCLES = 200_000_000


def a_process_serves_several_groups_without_nvshmem():
    groups, workspaces = [dist.new_group(ranks) for ranks in ([0, 1], [0, 1, 2], [1, 2])], []
    a, weight = integers(6, 16), integers(8, 16)
    for group in groups:
        if dist.get_rank(group) >= 0:
            workspaces.append(agg.Workspace(group, max_rows=6, k=16))
    for workspace in workspaces:
        same(agg.all_gather_matmul(a.chunk(workspace.world_size)[workspace.rank], weight, workspace), a @ weight.T)
    for workspace in workspaces:
        memory = weakref.ref(by_handle(workspace._handle).buffers._memory.local)
        workspace.close()
        assert memory() is None
    assert "nvshmem" not in sys.modules


def two_workspaces_on_two_streams_finish_whichever_starts_first():
    a, weight, streams = integers(6, 16), integers(8, 16), [torch.cuda.Stream() for _ in range(2)]
    for max_sms in (None, torch.cuda.get_device_properties().multi_processor_count // 2):
        workspaces = [agg.Workspace(max_rows=6, k=16, max_sms=max_sms) for _ in streams]
        for workspace in workspaces:
            workspace.warm_up([weight])
        torch.cuda.synchronize()
        outs = []
        for index, (workspace, stream) in enumerate(zip(workspaces, streams, strict=True)):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(DELAY_CYCLES * (index == dist.get_rank() % 2))
                outs.append(agg.all_gather_matmul(own(a), weight, workspace))
        torch.cuda.synchronize()
        for workspace, out in zip(workspaces, outs, strict=True):
            workspace.close()
            same(out, a @ weight.T)


def a_weights_gradient_is_right_at_a_layers_size():
    for rows in (24, 3000):
        x, weight, grad = integers(rows, 3072), leaf(integers(1024, 3072)), integers(rows, 1024)
        with agg.Workspace(max_rows=rows, k=3072) as workspace:
            agg.all_gather_matmul(own(x), weight, workspace).backward(grad)
        same(weight.grad, (grad.double().T @ x.double()).bfloat16())


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
run_checks(
    a_process_serves_several_groups_without_nvshmem,
    two_workspaces_on_two_streams_finish_whichever_starts_first,
    a_weights_gradient_is_right_at_a_layers_size,
)
