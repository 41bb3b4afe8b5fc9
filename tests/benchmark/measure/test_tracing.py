"""Traces of real launches."""

import itertools
from collections import Counter
from dataclasses import replace

import torch

from agg.benchmark.measure.tracing import decode_trace_events
from agg.benchmark.records.trace import Span
from agg.kernels.protocol import trace_events as layout
from agg.ops.ag_gemm.launch import all_gather_gemm_call
from agg.ops.ag_gemm.portable import trace_slots
from tests.one_rank import OPTIONS, SPEC, integers, make_workspace, offer


def test_a_trace_has_every_chunk_and_tile_and_each_cta_does_one_thing_at_a_time():
    """Each of 3 ranks gets 2 chunks. Of 3 tiles, one is split in 2 parts and summed in 4 strips."""
    workspace = make_workspace(3, 64, 1024, link="nvlink4")
    a, weight, out = integers(192, 1024), integers(8, 1024), integers(192, 8)
    shard, options = offer(workspace, a), replace(OPTIONS, split_tiles=1, split_parts=2, lockstep=True)
    trace_events = torch.zeros(trace_slots(shard, out, workspace, options), dtype=torch.int64, device=out.device)
    all_gather_gemm_call(shard, weight, out, workspace, options, trace_events).bind()()
    spans = decode_trace_events(trace_events)
    counts = Counter(span.activity for span in spans)
    assert [counts[name] for name in ("stage", "copy", "link", "sum", "align")] == [2, 4, 4, 4, 2]
    assert counts["compute"] >= 4
    assert {span.cta for span in spans} == set(range(SPEC.sm_count))
    assert all(span.start_us <= span.end_us for span in spans)
    assert all(one.end_us == then.start_us for one, then in itertools.pairwise(spans) if one.cta == then.cta)
    assert torch.equal(out.double(), a.double() @ weight.double().T)


def test_the_clocks_low_bits_may_wrap_within_a_trace():
    def record_event(time_ns, activity):
        word = (time_ns << 16 | 7 << 4 | activity.value) % 2**64
        return word - 2**64 * (word >= 2**63)

    words = [
        record_event(2**48 - 1000, layout.WAITING),
        0,
        record_event(2**48 + 500, layout.COMPUTING),
        record_event(2**48 + 4000, layout.DONE),
    ]
    assert decode_trace_events(torch.tensor(words)) == [Span(7, "wait", 0, 1.5), Span(7, "compute", 1.5, 5)]
