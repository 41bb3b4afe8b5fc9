"""An emulated link's latency, on a clock that moves only while a kernel waits."""

from dataclasses import replace

import pytest
import torch

from agg.benchmark.operators.baselines import prepare_library_gather
from agg.benchmark.operators.pipelined import prepare_pipelined
from agg.benchmark.operators.scatter_baselines import prepare_pipelined_scatter, prepare_reduce_scatter
from agg.config.options import GatherOptions
from agg.kernels.protocol import instructions
from agg.ops.gather.launch import prepare_all_gather
from agg.ops.gemm_rs.launch import gemm_reduce_scatter
from agg.ops.gemm_rs.rules import ONLY_GATHERING
from tests.one_rank import OPTIONS, SPEC, integers, run_fused, scatter_workspace

pytestmark = pytest.mark.skipif(not instructions.INTERPRETED, reason="replaces the interpreter's clock")
TICK_S = 0.02


class Clock:
    now_s = 1.0

    def monotonic_ns(self):
        return round(self.now_s * 1e9)

    def sleep(self, _):
        self.now_s += TICK_S


A, WEIGHT, OUT = integers(16, 256), integers(256, 256), integers(4, 256)
CALLS = {
    "ag-gemm": lambda workspace: run_fused(workspace, A, WEIGHT[:8], num_comm_sms=1),
    "gemm-rs": lambda workspace: gemm_reduce_scatter(
        A, WEIGHT, OUT, workspace, replace(OPTIONS, **ONLY_GATHERING, num_comm_sms=1, block_n=256, block_k=64)
    ),
    "copy": lambda workspace: prepare_all_gather(A[:4], workspace, GatherOptions(1, 64))(),
    "gather": lambda workspace: prepare_library_gather(A[:4], workspace)(),
    "pipelined gather": lambda workspace: prepare_pipelined(A[:4], lambda *_: None, workspace)(),
    "reduce-scatter": lambda workspace: prepare_reduce_scatter(OUT, workspace)(),
    "pipelined scatter": lambda workspace: prepare_pipelined_scatter(lambda *_: None, OUT, workspace)(),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_implementation_pays_it_once_and_the_link_never_idles(name, monkeypatch):
    """Three peers send 2,048 bytes each, in 0.5 s each, and the latency is 0.3 s."""
    workspace = scatter_workspace(4, 4, 256, torch.bfloat16, link="0.004096MB/s", latency_us=3e5)
    # Interpreted CTAs run one after another, so only one may be on the link.
    workspace.fabric.spec = replace(SPEC, sm_count=1 if name == "reduce-scatter" else 2)
    monkeypatch.setattr(instructions, "time", clock := Clock())
    CALLS[name](workspace)
    assert 1.8 <= clock.now_s - 1 + 1e-6 <= 1.8 + 4 * TICK_S
