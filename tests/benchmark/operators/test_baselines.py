"""The baselines on solo, where they must respect the same link as the fused kernel."""

import time

import pytest
import torch

from agg.benchmark.operators.async_tp import prepare_async_tp
from agg.benchmark.operators.baselines import prepare_library_gather
from agg.benchmark.operators.pipelined import prepare_pipelined
from agg.errors import Unavailable
from tests.one_rank import integers, make_workspace, offer


def multiplier(weight, out):
    return lambda shard, rank: torch.mm(shard, weight.T, out=out.split(len(shard))[rank])


@pytest.mark.parametrize("link", ["hbm", "nvlink4"])
def test_pipelined_gathers_and_multiplies(link):
    workspace = make_workspace(4, 5, 1032, link=link)
    a, weight, out = integers(20, 1032), integers(8, 1032), integers(20, 8)
    shard = offer(workspace, a)
    prepare_pipelined(shard, multiplier(weight, out), workspace)()
    assert torch.equal(workspace.gathered(20), a)
    assert torch.equal(out.double(), a.double() @ weight.double().T)


@pytest.mark.parametrize("baseline", ["gather", "pipelined", "copy-engine"])
def test_no_baseline_outruns_a_paced_link(baseline):
    """3 peers' shards of 4 × 512 elements are 12,288 bytes: 1.2288 s at 0.01 MB/s."""
    workspace = make_workspace(4, 4, 512, link="0.01MB/s")
    a, weight, out = integers(16, 512), integers(8, 512), integers(16, 8)
    shard = offer(workspace, a)
    if baseline == "gather":
        call = prepare_library_gather(shard, workspace)
    else:
        call = prepare_pipelined(shard, multiplier(weight, out) if baseline == "pipelined" else None, workspace)
    started = time.monotonic()
    call()
    workspace.fabric.synchronize()
    assert time.monotonic() - started > 1.22
    assert torch.equal(workspace.gathered(16), a)


def test_async_tp_says_why_it_cannot_run_on_solo():
    with pytest.raises(Unavailable, match="gpus or shared"):
        prepare_async_tp(integers(4, 8), integers(8, 8), make_workspace(2, 4, 8).fabric)
