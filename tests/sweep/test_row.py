"""Rows in this process, as one rank of two."""

from agg.kernels.launch import bind
from agg.measure.stopwatch import make_stopwatch
from agg.plan.resolve import plan_rows
from agg.sweep.row import run_row
from tests.one_rank import SPEC, AnyRank
from tests.plan.planning import job_for
from tests.plan.test_nccl_log import CURRENT


def test_each_row_is_paced_at_its_own_rate_from_a_log_and_leaves_no_pace_behind(tmp_path, monkeypatch):
    # 1 GB/s at 1 KiB, and 2 GB/s at 4 KiB.
    log = CURRENT.replace("     1048576    ", " 1024 ", 1).replace("16777216", "4096")
    (tmp_path / "log").write_text(log.replace("100.00", "1.00").replace("200.00", "2.00"))
    job = job_for(link=str(tmp_path / "log"), world=2, shapes=["16x8x32", "64x8x32"], impls=["fused"], iters=1)
    fabric, paces = AnyRank(2, link=str(tmp_path / "log")), []
    monkeypatch.setattr("agg.ops.all_gather_gemm.bind", spy_on(paces))
    rows = [run_row(job, row, fabric, make_stopwatch(fabric), print)[0] for row in plan_rows(job, SPEC, None)]
    assert [(row.status, row.link, row.link_bytes_per_s) for row in rows] == [
        ("ok", "nccl-tests", 1e9),
        ("ok", "nccl-tests", 2e9),
    ]
    assert (paces, fabric.pace_arguments[1]) == ([1.0, 0.5], 0.0)


def spy_on(paces):
    def spy(kernel, ctas, *arguments, **settings):
        paces.append(arguments[kernel.arg_names.index("ns_per_byte")])
        return bind(kernel, ctas, *arguments, **settings)

    return spy
