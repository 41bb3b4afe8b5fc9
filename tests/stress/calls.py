"""One rank of a stress run: bursts of calls with no barrier, each with its own shape, data, options and delays."""

import random
import time
from dataclasses import replace

import torch

from agg.config.options import LaunchOptions
from agg.kernels.protocol.instructions import INTERPRETED
from agg.ops.ag_gemm.launch import all_gather_gemm_call
from agg.ops.gemm_rs.launch import gemm_reduce_scatter_call
from agg.ops.gemm_rs.rules import ONLY_GATHERING
from agg.ops.workspace import Workspace
from tests.stress.tampering import tamper

K, ROWS, WIDTHS = (136, (5, 24, 33), (8,)) if INTERPRETED else (1544, (1, 17, 127, 129, 300, 513), (8, 264, 776))
BURST, DATA_SETS = 8, 5


def small_integers(generator, *size):
    """Sparse, so that every product is exact in bf16."""
    values = torch.randint(-1, 2, size, generator=generator) * (torch.rand(size, generator=generator) < 0.25)
    return values.to(torch.bfloat16)


def random_options(chance, sm_count):
    """A rank's options need not be its peers'."""
    comm_ctas = chance.randint(2, sm_count // 2)
    return LaunchOptions(
        num_comm_sms=comm_ctas, num_intra_comm_sms=chance.randrange(comm_ctas), rejoin=chance.random() < 0.7,
        chunk_kib=chance.choice((4, 16, 256)), block_m=64, block_n=128, block_k=128, num_stages=3, num_warps=4,
        group_m=chance.choice((1, 3, 8)), stage_helpers=chance.choice((0, 3, 1024)), lockstep=chance.random() < 0.2,
        split_tiles=chance.choice((0, 0, 1, 5)), split_parts=2,
    )  # fmt: skip


def hold_back(chance):
    if chance.random() < 0.25:
        if INTERPRETED:
            time.sleep(chance.uniform(0, 0.3))
        else:
            torch.cuda._sleep(chance.randrange(400_000))


def run(order, fabric):
    bootstrap, world, rank = fabric.bootstrap, fabric.world, fabric.rank
    shared, own = random.Random(order.seed), random.Random(f"{order.seed} {rank}")
    tamper(order.without, own.random())
    if INTERPRETED:
        fabric.spec = replace(fabric.spec, sm_count=4)
    generator = torch.Generator().manual_seed(order.seed)
    a = small_integers(generator, DATA_SETS, world * max(ROWS), K).to(fabric.device)
    thin, wide = (
        small_integers(generator, *size, 8).to(fabric.device) for size in ((DATA_SETS, world, a.shape[1]), (K,))
    )
    weight = small_integers(generator.manual_seed(own.getrandbits(32)), max(WIDTHS), K).to(fabric.device)
    expected = (a.double() @ weight.double().T).to(a.dtype)
    seeds = torch.randint(2**40, (order.calls + BURST, 2), generator=generator).to(fabric.device)
    wrong, calls, wrong_elements = torch.zeros((), dtype=torch.int64, device=fabric.device), 0, 0
    with Workspace(fabric, world * max(ROWS), K, a.dtype, K) as workspace:

        def prepare_scatter(call):
            rows, data = shared.choice(ROWS), call % DATA_SETS
            out = torch.full((rows, K), torch.nan, dtype=a.dtype, device=fabric.device)
            options = replace(random_options(own, fabric.spec.sm_count), **ONLY_GATHERING, group_m=8)
            parts = thin[data, :, : world * rows]
            launch = gemm_reduce_scatter_call(parts[rank], wide, out, workspace, options, seeds[call]).bind()
            return launch, out, (parts[:, rank * rows :][:, :rows].float().sum(0) @ wide.float().T).to(a.dtype)

        def prepare(call):
            rows, n, data = shared.choice(ROWS), shared.choice(WIDTHS), call % DATA_SETS
            out = torch.full((world * rows, n), torch.nan, dtype=a.dtype, device=fabric.device)
            shard, options = a[data, rank * rows : (rank + 1) * rows], random_options(own, fabric.spec.sm_count)
            launch = all_gather_gemm_call(shard, weight[:n], out, workspace, options, seeds[call]).bind()
            return launch, out, expected[data, : len(out), :n]

        while calls < order.calls and not wrong_elements:
            kinds = [prepare_scatter if order.scatters and shared.random() < 0.5 else prepare for _ in range(BURST)]
            burst = [kind(calls + index) for index, kind in enumerate(kinds)]
            if not calls:
                # Every kernel is loaded before any spins.
                hold_back(random.Random(1))
                wrong += (burst[0][1] != burst[0][2]).sum() * 0
                fabric.synchronize()
                bootstrap.barrier("compile", 600)
                if rank == order.absent:
                    bootstrap.barrier("be missed", 600)
            for launch, _, _ in burst:
                hold_back(own)
                launch()
            for _, out, right in burst:
                wrong += (out != right).sum()
            calls += BURST
            if INTERPRETED or calls % (25 * BURST) == 0 or calls >= order.calls:
                fabric.synchronize()
                wrong_elements = sum(bootstrap.exchange(int(wrong), "count its wrong elements"))
    setup = {"device": fabric.spec.name, "placement": fabric.placement, "world": world, "nodes": fabric.nodes}
    return setup | {"seed": order.seed, "without": order.without, "calls": calls, "wrong_elements": wrong_elements}
