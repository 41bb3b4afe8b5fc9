"""Rows of GEMM + all-reduce: planned, against emulated peers, and on real ranks."""

import pytest

from agg.benchmark.measure.stopwatch import make_stopwatch
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.records import store
from agg.benchmark.sweep.repro import stored_job
from agg.benchmark.sweep.row import run_row
from agg.errors import BadInput
from tests.benchmark.plan.planning import interpreted_job, plan
from tests.cli.invoke import planned_rows
from tests.commands import FEW_SMS, agg
from tests.one_rank import SPEC, AnyRank


def test_a_models_tokens_are_not_padded_and_the_algorithm_follows_their_number():
    """At 370 GB/s 4.5 µs carry 101 rows of 16 KiB. One shot sends 84 more than two at 16 tokens, and 126 at 24."""
    flags = ("--op", "gemm-rs,gemm-ar", "--placement", "solo", "--epilogue", "rmsnorm", "--model", "llama3-70b")
    rows = [row for row in planned_rows(*flags, "--tokens", "1,16,24") if row["k"] == 1024]
    assert [(row["m"], row.get("epilogue"), row["options"].get("algorithm")) for row in rows] == [
        *((m, None, None) for m in (8, 16, 24)),
        (1, "rmsnorm", "one-shot"),
        (16, "rmsnorm", "one-shot"),
        (24, "rmsnorm", "two-shot"),
    ]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"op": "gemm-ar", "nodes": 2}, "within one node"),
        ({"op": "gemm-ar", "dtype": "fp8"}, "Use bf16 or fp16"),
        ({"op": "gemm-ar", "epilogue": "gelu"}, "rmsnorm"),
        ({"op": "gemm-rs", "epilogue": "rmsnorm"}, "has no epilogue"),
        ({"op": "gemm-rs", "options": {"algorithm": "one-shot"}}, "algorithm does not apply"),
        ({"options": {"algorithm": "two-shot"}}, "algorithm does not apply"),
    ],
)
def test_what_it_cannot_do_is_refused(asked, message):
    with pytest.raises(BadInput, match=message):
        plan(**asked)


@pytest.mark.slow
@pytest.mark.parametrize(("m", "epilogue", "algorithm"), [(1, "rmsnorm", "one-shot"), (7, None, "two-shot")])
def test_against_emulated_peers_every_implementation_is_right(m, epilogue, algorithm):
    """On 2 ranks the link carries 2 · 1/2 of the output, whose rows are 592 bytes, at 370 bytes per ns."""
    asked = {"op": "gemm-ar", "epilogue": epilogue, "options": {"algorithm": algorithm}}
    job = interpreted_job(**asked, world=2, shapes=[f"{m}x296x8"], iters=1, check_calls=2, trace=True)
    fabric = AnyRank(2, link="nvlink4")
    row, spans = run_row(job, plan_rows(job, SPEC, None)[0], fabric, make_stopwatch(fabric), print)
    assert (row.status, list(row.skipped)) == ("ok", ["torch-one-shot", "torch-two-shot"]), row.error
    assert list(row.timings) == ["fused", "gemm", "all-reduce", "serial", "pipelined"]
    assert row.link_ms * 1e6 == pytest.approx(m * 1.6)
    assert row.busbw_gb_per_s == row.algbw_gb_per_s
    assert "compute" in {span.activity for span in spans}


@pytest.mark.slow
def test_on_real_ranks_the_row_keeps_its_epilogue_and_algorithm(tmp_path):
    flags = ("--op", "gemm-ar", "--epilogue", "rmsnorm", "--option", "algorithm=two-shot", "--placement", "cpu")
    brief = ("--shapes", "3x64x8", "--iters", "1", "--warmup", "0", "--out", "run.json")
    done = agg("sweep", *flags, *brief, cwd=tmp_path, **FEW_SMS)
    assert done.returncode == 0, done.stdout + done.stderr
    [row] = store.load_any(tmp_path / "run.json").rows
    again = stored_job(row, None, {})
    assert (len(row.timings), again.epilogue, again.rows[0].given["algorithm"].value) == (5, "rmsnorm", "two-shot")
