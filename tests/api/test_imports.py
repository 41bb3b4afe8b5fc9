"""What a program loads when it only calls the operators."""

import sys

import pytest

from tests.commands import run

PROGRAM = """
import sys
import torch
import torch.distributed as dist
import agg

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
with agg.Workspace(max_rows=8, k=8, device="cpu") as workspace:
    ones = torch.ones(8, 8, dtype=workspace.dtype)
    assert (agg.all_gather_matmul(ones, ones, workspace) == 8).all()
    assert (agg.matmul_reduce_scatter(ones, ones, workspace) == 8).all()
dist.destroy_process_group()
print(*sys.modules)
"""


@pytest.mark.slow
def test_the_operators_load_neither_the_benchmark_nor_its_libraries(tmp_path):
    done = run([sys.executable, "-c", PROGRAM], tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    loaded = set(done.stdout.split())
    assert {"agg.ops.ag_gemm", "agg.ops.gemm_rs"} <= loaded
    assert not loaded & {"agg.benchmark", "agg.cli", "matplotlib", "typer", "rich"}
