"""One rank of a stress run: bursts of calls with no barrier, each with its own shape, data, options and delays."""

import random
import sys
import time
from dataclasses import replace
from unittest import mock

import torch

from agg.config.backends import ALGORITHMS, COPY_ENGINE, ONE_SHOT, PORTABLE, SM90, asks_for_sm90
from agg.config.options import GatherOptions, LaunchOptions
from agg.config.problem import fill_options
from agg.config.shape import Shape
from agg.kernels.protocol.instructions import INTERPRETED
from agg.ops.ag_gemm.launch import all_gather_gemm_call
from agg.ops.ag_gemm.rules import AG_GEMM
from agg.ops.gather.launch import prepare_all_gather, prepare_gather_rows
from agg.ops.gemm_ar.epilogue import AfterSum
from agg.ops.gemm_ar.launch import gemm_all_reduce_call
from agg.ops.gemm_ar.rules import GEMM_AR
from agg.ops.gemm_rs.launch import gemm_reduce_scatter_call
from agg.ops.gemm_rs.rules import GEMM_RS
from agg.ops.workspace import Workspace
from tests.stress import experts
from tests.stress.order import BUFFER_GUARDS
from tests.stress.tampering import tamper

# The rows that travel are any of TRAVELLING wide. A GEMM's other extent is any of OTHER.
TRAVELLING, OTHER = ((136, 24), (8,)) if INTERPRETED else ((1544, 264), (8, 264, 776))
ROWS = (5, 24, 33) if INTERPRETED else (1, 17, 127, 129, 300, 513)
BURST, DATA_SETS = 8, 5
# Binding a launch takes a GPU's host far longer than making it, so there a burst is made again in other orders.
ROUNDS = 1 if INTERPRETED else 25
# As a graph's replay may, this share of the calls takes the buffer of the call before.
REPEATS = 0.3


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


def random_sm90_options(chance, rank, mechanism, sm_count):
    """Each rank has one tile, so that its kernels are loaded before any spins."""
    block_m, block_n = ((128, 256), (64, 64), (128, 128), (64, 32))[rank % 4]
    return {
        "block_m": block_m, "block_n": block_n, "block_k": 64, "rejoin": chance.random() < 0.7,
        "chunk_kib": chance.choice((8, 24, 256)), "group_m": chance.choice((1, 3, 8)),
        "split_tiles": chance.choice((0, 0, 1, 5)), "split_parts": 3,
        **({"num_comm_sms": chance.randint(1, sm_count // 2)} if mechanism == "sms" else {}),
    }  # fmt: skip


def hold_back(chance):
    if chance.random() < 0.25:
        if INTERPRETED:
            time.sleep(chance.uniform(0, 0.3))
        else:
            torch.cuda._sleep(chance.randrange(400_000))


class Calls:
    """Makes one rank's calls. Each comes as its launch, its output and the right output."""

    def __init__(self, order, workspace, shared, own):
        self.workspace, self.shared, self.own = workspace, shared, own
        self.rank, self.world, self.device = workspace.fabric.rank, workspace.fabric.world, workspace.fabric.device
        # Without a buffer's guard, a late flag of another shape could replace a new one, and end in a timeout.
        one_shape = order.without in BUFFER_GUARDS
        self.rows, self.widths = (ROWS[-1:], TRAVELLING[:1]) if one_shape else (ROWS, TRAVELLING)
        # Sums that wait for no cells could land in an inbox that is still being emptied, and end in a timeout too.
        self.flags_only = order.without == "cells" and SM90 in (order.options.get("backend"), *order.backends)
        self.given, self.only_experts = dict(order.options), set(order.operators) == {"moe"}
        if order.backends:
            self.given["backend"] = order.backends[self.rank % len(order.backends)]
        self.copies = self.given.get("mechanism") == COPY_ENGINE
        if self.copies or self.given.get("backend") == PORTABLE:
            self.given.pop("mechanism", None)
        generator, m = torch.Generator().manual_seed(order.seed), workspace.max_rows

        def draw(*size):
            return small_integers(generator, *size).to(self.device)

        self.a = {k: draw(DATA_SETS, m, k) for k in TRAVELLING}
        self.thin, self.wide = draw(DATA_SETS, self.world, m, 8), draw(max(TRAVELLING), 8)
        self.seeds = torch.randint(2**40, (order.calls + BURST, 2), generator=generator).to(self.device)
        count, width = self.world * experts.OWN_EXPERTS, experts.WIDTH
        self.experts = {k: (draw(count, width, k), draw(count, k, width)) for k in TRAVELLING}
        generator.manual_seed(own.getrandbits(32))
        self.weights = {k: draw(max(OTHER), k) for k in TRAVELLING}
        self.products = {k: (a.double() @ self.weights[k].double().T).to(a.dtype) for k, a in self.a.items()}

    def make(self, operator, call):
        rows, width = self.shared.choice(self.rows), self.shared.choice(self.widths)
        return getattr(self, operator.replace("-", "_"))(call, rows, width)

    def poisoned(self, *size):
        return torch.full(size, torch.nan, dtype=torch.bfloat16, device=self.device)

    def options(self, operator, shape):
        if asks_for_sm90(self.given):
            chosen = random_sm90_options(
                self.own, self.rank, self.given.get("mechanism"), self.workspace.fabric.spec.sm_count
            )
            if self.workspace.network:
                chosen["rejoin"] = False
            return fill_options(
                self.workspace.problem(operator, shape), chosen | self.given | dict(operator.gemm.unused_options)
            )
        chosen = random_options(self.own, self.workspace.fabric.spec.sm_count)
        return replace(chosen, **self.given | dict(operator.gemm.unused_options))

    def seed(self, call, options):
        """The portable kernels take that of their delays in place of a trace."""
        return self.seeds[call] if options.backend == PORTABLE else None

    def gather_options(self):
        return GatherOptions(self.own.randint(2, self.workspace.fabric.spec.sm_count), self.own.choice((4, 256)))

    def rows_of(self, call, rows, k):
        a = self.a[k][call % DATA_SETS, : self.world * rows]
        return a, a.chunk(self.world)[self.rank]

    def ag_gemm(self, call, rows, k):
        (a, shard), n = self.rows_of(call, rows, k), self.shared.choice(OTHER)
        out, options = self.poisoned(len(a), n), self.options(AG_GEMM, Shape(len(a), n, k))
        # Most calls, so that the others meet peers that copy.
        if self.copies and (not call or self.own.random() < 0.7):
            options = replace(options, mechanism=COPY_ENGINE, num_comm_sms=0, num_intra_comm_sms=0, stage_helpers=0)
        fused = all_gather_gemm_call(
            shard, self.weights[k][:n], out, self.workspace, options, self.seed(call, options)
        )
        return fused.bind(), out, self.products[k][call % DATA_SETS, : len(a), :n]

    def gemm_rs(self, call, rows, n, inbox=None):
        """Unless the order says, half of those that fit an inbox go through it."""
        inbox = self.given.get("flags_in_data", self.shared.random() < 0.5 if inbox is None else inbox)
        parts, weight = self.thin[call % DATA_SETS, :, : self.world * rows], self.wide[:n]
        out, options = self.poisoned(rows, n), self.options(GEMM_RS, Shape(self.world * rows, n, 8))
        options = replace(
            options, flags_in_data=inbox and self.world * out.nbytes <= len(self.workspace.inboxes[0])
        )
        fused = gemm_reduce_scatter_call(
            parts[self.rank], weight, out, self.workspace, options, self.seed(call, options)
        )
        right = parts[:, self.rank * rows :][:, :rows].float().sum(0) @ weight.float().T
        return fused.bind(), out, right.to(out.dtype)

    def gemm_ar(self, call, rows, n, algorithm=None):
        """Half of those that would fit an inbox go with flags."""
        algorithm = algorithm or self.shared.choice(ALGORITHMS)
        m = rows if algorithm == ONE_SHOT else self.world * rows - self.shared.randrange(self.world)
        parts, weight, residual = self.thin[call % DATA_SETS, :, :m], self.wide[:n], self.a[n][call % DATA_SETS, :m]
        out, options = self.poisoned(m, n), replace(self.options(GEMM_AR, Shape(m, n, 8)), algorithm=algorithm)
        after, inboxes = AfterSum(residual=residual), self.workspace.inboxes
        fused = gemm_all_reduce_call(
            parts[self.rank], weight, out, self.workspace, options, self.seed(call, options), after
        )
        none = [inboxes[0][:0]]
        chosen = none if self.flags_only else self.shared.choice((inboxes, none))
        with mock.patch.object(self.workspace, "inboxes", chosen):
            launch = fused.bind()
        return launch, out, (parts.float().sum(0) @ weight.float().T + residual).to(out.dtype)

    def moe(self, call, rows, k):
        """On the portable back end, unless the order is for experts alone."""
        on_sm90, shard = self.only_experts and asks_for_sm90(self.given), self.rows_of(call, rows, k)[1]
        sm_count = self.workspace.fabric.spec.sm_count

        def options(problem):
            unused = problem.gemm.unused_on(SM90 if on_sm90 else PORTABLE)
            if on_sm90:
                return fill_options(
                    problem, random_sm90_options(self.own, self.rank, None, sm_count) | self.given | unused
                )
            return replace(random_options(self.own, sm_count), **unused)

        return experts.layer(
            self.workspace, self.own, shard, self.experts[k], options, None if on_sm90 else self.seeds[call]
        )

    def gather(self, call, rows, k):
        (a, shard), out = self.rows_of(call, rows, k), self.poisoned(self.world * rows, k)
        launch = prepare_all_gather(shard, self.workspace, self.gather_options())
        return lambda: (launch(), out.copy_(self.workspace.gathered(len(a), k))), out, a

    def chosen_rows(self, call, rows, _):
        a, shard = self.rows_of(call, rows, self.workspace.k)
        index = torch.tensor(self.own.choices(range(len(a)), k=40))
        out = self.poisoned(len(index), self.workspace.k)
        return prepare_gather_rows(shard, out, self.workspace, self.gather_options(), index), out, a[index]


def run(order, fabric):
    bootstrap, world, rank = fabric.bootstrap, fabric.world, fabric.rank
    shared, own = random.Random(order.seed), random.Random(f"{order.seed} {rank}")
    tamper(order.without, own.random())
    if INTERPRETED:
        fabric.spec = replace(fabric.spec, sm_count=4)
    wrong, calls, wrong_elements = torch.zeros((), dtype=torch.int64, device=fabric.device), 0, 0
    with Workspace(fabric, world * max(ROWS), TRAVELLING[0], torch.bfloat16, TRAVELLING[1]) as workspace:
        maker = Calls(order, workspace, shared, own)
        # Every kernel is loaded before any spins.
        for operator in dict.fromkeys(order.operators):
            _, out, right = maker.make(operator, 0)
            wrong += (out.copy_(right) != right).sum()
        for inbox in (False, True) if "gemm-rs" in order.operators else ():
            maker.gemm_rs(0, ROWS[0], TRAVELLING[0], inbox)
        for algorithm in ALGORITHMS if "gemm-ar" in order.operators else ():
            maker.gemm_ar(0, ROWS[0], TRAVELLING[0], algorithm)
        hold_back(random.Random(1))
        fabric.synchronize()
        bootstrap.barrier("compile", 600)
        if rank == order.absent:
            bootstrap.barrier("be missed", 600)
        while calls < order.calls and not wrong_elements:
            burst = [maker.make(shared.choice(order.operators), calls // ROUNDS + index) for index in range(BURST)]
            for _ in range(ROUNDS):
                for launch, _, _ in shared.sample(burst, BURST):
                    hold_back(own)
                    workspace.turn.buffer ^= shared.random() < (1 if order.without in BUFFER_GUARDS else REPEATS)
                    launch()
                for _, out, right in burst:
                    wrong += (out != right).sum()
                    out.fill_(torch.nan)
                calls += BURST
            if INTERPRETED or calls % (25 * BURST) == 0 or calls >= order.calls:
                fabric.synchronize()
                wrong_elements = sum(bootstrap.exchange(int(wrong), "count its wrong elements"))
            if rank == 0 and calls % 10_000 == 0:
                print(f"{calls:,} calls are done.", file=sys.stderr)
    setup = {"device": fabric.spec.name, "placement": fabric.placement, "world": world, "nodes": fabric.nodes}
    given = {"options": order.options, "backends": order.backends, "seed": order.seed, "without": order.without}
    counts = {"calls": calls, "wrong_elements": wrong_elements}
    return setup | {"operators": list(dict.fromkeys(order.operators))} | given | counts
