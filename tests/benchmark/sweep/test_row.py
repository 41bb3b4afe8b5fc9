"""Rows in this process, as one rank of two."""

from itertools import groupby

import pytest

from agg.benchmark.measure.stopwatch import make_stopwatch
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.records import store
from agg.benchmark.sweep.row import run_row
from agg.comm.topology import gpu_identity
from agg.kernels.launch import KernelCall
from tests.benchmark.placements.stand_ins import stand_in_cuda, stand_in_nvml
from tests.benchmark.plan.planning import interpreted_job
from tests.benchmark.plan.test_nccl_log import CURRENT
from tests.benchmark.records.samples import make_results
from tests.one_rank import SPEC, AnyRank


@pytest.mark.slow
def test_each_row_is_paced_at_its_own_rate_from_a_log_and_leaves_no_pace_behind(tmp_path, monkeypatch):
    # 1 GB/s at 1 KiB, and 2 GB/s at 4 KiB.
    log = CURRENT.replace("     1048576    ", " 1024 ", 1).replace("16777216", "4096")
    (tmp_path / "log").write_text(log.replace("100.00", "1.00").replace("200.00", "2.00"))
    job = interpreted_job(
        link=str(tmp_path / "log"), world=2, shapes=["16x8x32", "64x8x32"], impls=["fused"], iters=1
    )
    fabric, paces = AnyRank(2, link=str(tmp_path / "log")), []
    monkeypatch.setattr("agg.ops.ag_gemm.portable.KernelCall", spy_on(paces))
    rows = [run_row(job, row, fabric, make_stopwatch(fabric), print)[0] for row in plan_rows(job, SPEC, None)]
    assert [(row.status, row.link, row.link_bytes_per_s) for row in rows] == [
        ("ok", "nccl-tests", 1e9),
        ("ok", "nccl-tests", 2e9),
    ]
    assert (paces, fabric.link_ns_per_byte) == ([1.0, 1.0, 0.5, 0.5], 0.0)


@pytest.mark.slow
def test_a_row_on_a_throttling_gpu_passes_with_its_state_and_a_flag_and_can_be_read_back(tmp_path, monkeypatch):
    stand_in_cuda(monkeypatch)
    stand_in_nvml(
        monkeypatch,
        ClockInfo=lambda gpu, kind: 1350,
        CurrentClocksEventReasons=lambda gpu: 0x40,
        TotalEnergyConsumption=lambda gpu: 7,
    )
    monkeypatch.setattr("agg.benchmark.sweep.row.identify", lambda fabric: gpu_identity(0))
    job, fabric = interpreted_job(link="hbm", world=2, shapes=["16x8x32"], impls=["fused"]), AnyRank(2)
    row, _ = run_row(job, plan_rows(job, SPEC, None)[0], fabric, make_stopwatch(fabric), print)
    store.save(make_results(row), tmp_path / "run.json", overwrite=False)
    assert store.load(tmp_path / "run.json").rows == [row]
    [state] = row.gpu_states
    assert (row.status, "throttled" in row.flags, row.timings["fused"].energy_mj) == ("ok", True, None)
    assert (state.sm_clock_mhz, state.throttle_reasons, state.power_w) == (1350, ["hardware thermal"], None)


@pytest.mark.slow
def test_every_kernel_of_a_row_is_loaded_before_the_ranks_agree_to_run_any(monkeypatch):
    """Loading waits for the device, on which a kernel may be waiting for this rank."""
    events, bind = [], KernelCall.bind

    def noting_bind(call):
        events.append("load")
        launch = bind(call)
        return lambda: (events.append("run"), launch())

    monkeypatch.setattr(KernelCall, "bind", noting_bind)
    monkeypatch.setattr(
        "agg.benchmark.measure.trial.Trial.wait_for_compilers", lambda trial: events.append("agree")
    )
    job = interpreted_job(world=2, shapes=["16x8x32"], impls=["fused", "copy", "pipelined"], iters=1, trace=True)
    fabric = AnyRank(2, link="nvlink4")
    run_row(job, plan_rows(job, SPEC, None)[0], fabric, make_stopwatch(fabric), print)
    assert [event for event, _ in groupby(events)] == ["load", "agree", "run"] * 2


def spy_on(paces):
    def spy(kernel, ctas, *arguments, **settings):
        paces.append(arguments[kernel.arg_names.index("link")].ns_per_byte)
        return KernelCall(kernel, ctas, *arguments, **settings)

    return spy
