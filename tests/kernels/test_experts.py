"""Dispatch + grouped GEMM and grouped GEMM + combine, as one rank among emulated ones."""

from dataclasses import replace

import pytest
import torch

from agg.benchmark.measure.tracing import decode_trace_events
from agg.config.experts import Experts
from agg.errors import BadInput, KernelTimeout
from agg.kernels.portable.moe import gemm_combine, send_role, sum_role
from agg.kernels.protocol.emulated_link import book_link
from agg.kernels.protocol.instructions import INTERPRETED
from agg.ops.dispatch_gemm.launch import dispatch_gemm_call
from agg.ops.experts.operands import EmulatedPeers, Tokens
from agg.ops.experts.routing import routing_of
from agg.ops.gemm_combine.launch import gemm_combine_call
from agg.ops.moe.launch import moe_call, trace_slots
from tests.one_rank import DEVICE, OPTIONS, assert_exact, integers, make_workspace, poison, set_epoch, silence

COMBINE = replace(OPTIONS, chunk_kib=1, block_n=256, block_k=64)
DISPATCH = replace(OPTIONS, block_k=256, block_n=64)


class Case:
    """Small integers, and router weights of 1 and 2, so that every product and sum is exact."""

    def __init__(self, routing, ids, own_tokens=None, width=24):
        self.routing, self.fabric, self.width = routing, routing.fabric, width
        (world, count, _), hidden, rank = ids.shape, routing.hidden, routing.fabric.rank
        dtype, own_tokens = routing.workspace.dtype, count if own_tokens is None else own_tokens
        ids = ids.to(DEVICE, copy=True)
        ids[rank, own_tokens:] = -1
        x = integers(world * count, hidden, dtype).view(world, count, hidden)
        self.all = Tokens(x, ids, torch.randint(1, 3, ids.shape, device=DEVICE).float())
        self.own = Tokens(*(one[rank, :own_tokens].clone() for one in self.all))
        theirs = Tokens(*(one.clone() for one in self.all))
        theirs.x[rank] = torch.nan
        self.peers = EmulatedPeers(theirs, integers(world * own_tokens, hidden, dtype).view(world, -1, hidden))
        self.out = torch.full_like(self.own.x, torch.nan)

    def weight(self, rows, columns):
        return integers(self.routing.own_experts * rows, columns, self.own.x.dtype).view(-1, rows, columns)

    def rows(self):
        """The expert, rank, token and choice of each, in the dispatch's order."""
        rank, world, own = self.fabric.rank, self.fabric.world, self.routing.own_experts
        found = [
            (expert, source % world, token, choice)
            for expert in range(own)
            for source in range(rank, rank + world)
            for token, choice in (self.all.expert_ids[source % world] == rank * own + expert).nonzero().tolist()
        ]
        return torch.tensor(found, dtype=torch.int64, device=DEVICE).view(-1, 4).unbind(1)

    def run(self, call):
        poison(self.routing.workspace)
        call.bind()()
        self.fabric.synchronize()

    def dispatch(self, **options):
        weight, (experts, ranks, tokens, _) = self.weight(self.width, self.routing.hidden), self.rows()
        out = weight.new_full((len(experts) + 1, self.width), 7)
        self.run(
            dispatch_gemm_call(self.own, weight, out, self.routing, replace(DISPATCH, **options), None, self.peers)
        )
        assert torch.equal(out[:-1].double(), products(self.all.x[ranks, tokens], weight, experts))
        assert (out[-1] == 7).all()

    def combine(self, **options):
        down, experts = self.weight(self.routing.hidden, self.width), self.rows()[0]
        a = integers(len(experts) + 1, self.width, down.dtype)
        self.run(gemm_combine_call(a, down, self.out, self.routing, replace(COMBINE, **options), None, self.peers))
        for found, expected in self.combined(products(a[:-1], down, experts)):
            assert torch.equal(found.double(), expected)

    def combined(self, results):
        """What was sent for the peers' tokens, and this rank's output; each with what these rows' results give."""
        (_, ranks, tokens, choices), rank = self.rows(), self.fabric.rank
        sums = torch.zeros_like(self.all.x, dtype=torch.float64)
        sums.index_put_((ranks, tokens), results * self.all.expert_weights[ranks, tokens, choices, None], True)
        out = sums[rank, : len(self.out)].clone()
        for peer in set(range(self.fabric.world)) - {rank}:
            out += self.peers.returned[peer] * (self.own.expert_ids // self.routing.own_experts == peer).any(
                1, True
            )
        return (self.routing.combined()[ranks, tokens], sums[ranks, tokens]), (self.out, out)


def products(rows, weight, experts):
    every = torch.einsum("rk,enk->ren", rows.double(), weight.double())
    return every[torch.arange(len(rows)), experts]


def routing_for(world, total, top_k, tokens, hidden=40, **workspace):
    return routing_of(make_workspace(world, tokens, hidden, **workspace), Experts(total, top_k))


def any_ids(world, tokens, total, top_k):
    """With repeats within a token, and some that are −1."""
    return torch.randint(-1, total, (world, tokens, top_k))


ROUTINGS = {
    "any": lambda: (any_ids(3, 37, 6, 3), None),
    "all on one expert here": lambda: (torch.full((3, 37, 3), 3), None),
    "all on one expert elsewhere": lambda: (torch.zeros(3, 5, 3, dtype=torch.int32), None),
    "no expert at all": lambda: (torch.full((3, 5, 3), -1), None),
    "fewer own tokens": lambda: (any_ids(3, 9, 6, 3), 2),
    "no own tokens": lambda: (any_ids(3, 9, 6, 3), 0),
}


@pytest.fixture(scope="module")
def shared_routing():
    return routing_for(3, 6, 3, 40, rank=1)


@pytest.mark.parametrize("name", ROUTINGS)
def test_every_routing_is_exact_in_memory_that_others_have_used(shared_routing, name):
    case = Case(shared_routing, *ROUTINGS[name]())
    case.dispatch()
    case.combine()


def test_several_panels_and_steps_without_rejoining_in_fp16():
    case = Case(routing_for(2, 2, 2, 5, hidden=1048, dtype=torch.float16), any_ids(2, 5, 2, 2), width=72)
    case.dispatch(rejoin=False, chunk_kib=5)
    case.combine(rejoin=False)


@pytest.mark.parametrize("group_m", [2, 4])
def test_every_tile_of_a_tall_expert_is_taken_in_its_uneven_groups(group_m):
    """Nine row blocks: in groups of 2, 2, 2, 2 and 1; or 4 for the own rank's, and then 3 and 2."""
    ids = torch.zeros(2, 90, 3, dtype=torch.int64)
    Case(routing_for(2, 2, 3, 90, hidden=8), ids, width=72).dispatch(group_m=group_m)


def test_more_choices_than_one_step_of_the_sort_takes():
    ids = torch.where(torch.rand(1, 140, 32) < 0.02, any_ids(1, 140, 2, 32), -1)
    case = Case(routing_for(1, 2, 32, 140, hidden=8), ids)
    case.dispatch()
    case.combine()


@pytest.mark.skipif(not INTERPRETED, reason="counts calls of a device function")
def test_a_token_crosses_the_link_once_each_way(monkeypatch):
    booked = []

    def book(link, size_bytes):
        booked.append(size_bytes.handle.data.item())
        return book_link(link, size_bytes)

    for role in (send_role, sum_role, gemm_combine):
        monkeypatch.setattr(role, "book_link", book)
    # Of the peer's tokens, one has three rows here, one has one, and one has none.
    ids = torch.tensor([[[0, 1, 2]] * 3, [[1, 0, 1], [3, 0, 2], [2, 3, -1]]])
    case = Case(routing_for(2, 4, 3, 3, link="nvlink4"), ids)
    case.dispatch()
    assert sum(booked) == 2 * 80
    case.combine()
    assert sum(booked) == 4 * 80


def test_it_takes_turns_with_a_gather_while_the_epoch_wraps():
    routing = routing_for(2, 2, 2, 8)
    set_epoch(routing.workspace, 2**31 - 2)
    case = Case(routing, any_ids(2, 8, 2, 2))
    case.dispatch()
    assert_exact(routing.workspace, 8, 8)
    case.combine()


def run_layer(case, trace_events=None):
    gate_up, down = (case.weight(*shape) for shape in ((2 * case.width, 40), (40, case.width)))
    case.run(moe_call(case.own, gate_up, down, case.out, case.routing, DISPATCH, trace_events, case.peers))
    return gate_up, down


def test_a_traced_layer_on_a_slow_link_has_the_gate_and_every_role():
    case = Case(routing_for(2, 4, 2, 9, link="nvlink4", latency_us=2.5), any_ids(2, 9, 4, 2), width=40)
    events = torch.zeros(trace_slots(case.routing, case.width, DISPATCH), dtype=torch.int64, device=DEVICE)
    (gate_up, down), (experts, ranks, tokens, _) = run_layer(case, events), case.rows()
    gate, up = products(case.all.x[ranks, tokens], gate_up, experts).chunk(2, 1)
    for found, expected in case.combined(products(torch.nn.functional.silu(gate) * up, down, experts)):
        assert (found - expected).norm() < 2**-7 * expected.norm()
    assert {"stage", "copy", "link", "compute", "wait"} <= {span.activity for span in decode_trace_events(events)}


@pytest.mark.parametrize("bad", [4, -2, 2**32 + 1])
def test_a_bad_id_spoils_its_token_alone_and_is_raised_once(bad):
    ids = any_ids(2, 4, 4, 2)
    ids[0, 2, 1] = bad
    case = Case(routing_for(2, 4, 2, 4), ids)
    run_layer(case)
    assert case.out.isnan().all(1).tolist() == case.out.isnan().any(1).tolist() == [False, False, True, False]
    with pytest.raises(BadInput, match=f"holds {bad} for token 2 of rank 0.* Use 0 to 3, or -1"):
        case.routing.check()
    case.routing.check()


@pytest.mark.parametrize(
    ("lost", "awaited"),
    [("routing", "send its tokens"), ("tokens", "send its tokens"), ("sums", "offer its partial sums")],
)
def test_a_silent_peer_is_named_and_the_output_is_poisoned(lost, awaited):
    ids = torch.ones(2, 4, 1, dtype=torch.int64) * (lost == "sums")
    case = Case(routing_for(2, 2, 1, 4, timeout_s=0.1), ids)
    workspace = silence(case.routing.workspace, 1)
    workspace.started[1] = 2
    case.out.zero_()
    if lost == "routing":
        for mailbox in case.routing.mailboxes:
            mailbox.peers[1] = workspace.nowhere.data_ptr() + 64
    with pytest.raises(KernelTimeout, match=f"rank 1 to {awaited}"):
        run_layer(case)
    assert case.out.isnan().all()


def test_a_dispatch_alone_is_poisoned_if_a_peers_routing_never_comes():
    case = Case(routing_for(2, 2, 1, 4, timeout_s=0.1), torch.zeros(2, 4, 1, dtype=torch.int64))
    silence(case.routing.workspace, 1)
    out = case.own.x.new_zeros(8, 264)
    with pytest.raises(KernelTimeout, match="rank 1"):
        case.run(dispatch_gemm_call(case.own, case.weight(264, 40), out, case.routing, DISPATCH, None, case.peers))
    assert out.isnan().all()
