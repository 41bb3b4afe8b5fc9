"""agg doctor's verdicts on machines that are described, and its case on this one."""

from dataclasses import replace

import pytest

from agg.benchmark.doctor.diagnosis import obstacles, run_checks
from agg.benchmark.doctor.machine import Machine
from agg.config.device import NOMINAL_DEVICES, NOMINAL_H100
from tests.benchmark.sweep.faults import WITH_FAULTS
from tests.commands import FEW_SMS, agg

TORCH = {"version": "2.11.0+cu130", "cuda": "13.0", "sees_gpu": True}
LIBRARIES = {
    "torch": TORCH,
    "triton": {"version": "3.10.0"},
    "nccl": {"version": "2.28"},
    "nvshmem": {"version": "3.4"},
}
EIGHT = Machine("580.1", [NOMINAL_H100] * 8, LIBRARIES, [], has_mps=True, has_bitcode=True)


@pytest.mark.parametrize(
    ("change", "working", "remedy"),
    [
        ({}, "gpus solo shared cpu", ""),
        ({"gpus": [NOMINAL_H100]}, "solo shared cpu", "solo and shared stand in"),
        ({"without_peer_access": [(0, 4), (4, 0)]}, "solo shared cpu", "nvidia-smi topo"),
        ({"gpus": [NOMINAL_H100, NOMINAL_DEVICES[80]]}, "solo shared cpu", "GPUs of one kind"),
        ({"gpus": [replace(NOMINAL_H100, arch=75)] * 2}, "cpu", "sm_80 or newer"),
        ({"has_mps": False}, "gpus solo cpu", "nvidia-cuda-mps-control"),
        ({"libraries": LIBRARIES | {"nvshmem": {"error": "No module"}}}, "solo cpu", ".[gpu]"),
        ({"libraries": LIBRARIES | {"torch": TORCH | {"sees_gpu": False}}}, "cpu", "driver to one for CUDA 13.0"),
        ({"libraries": LIBRARIES | {"triton": {"version": "3.5.1"}}}, "", ".[gpu]"),
        ({"libraries": LIBRARIES | {"torch": {"error": "crashed"}}}, "", ".[gpu]"),
    ],
)
def test_it_says_which_placements_work_and_how_to_mend_the_others(change, working, remedy):
    checks = run_checks(replace(EIGHT, **change))
    assert [placement for placement, lacks in obstacles(checks).items() if not lacks] == working.split()
    assert remedy in " ".join(check.remedy or "" for check in checks.values())


@pytest.mark.slow
def test_without_a_gpu_its_case_runs_on_cpu(tmp_path):
    done = agg("doctor", cwd=tmp_path, CUDA_VISIBLE_DEVICES="", **FEW_SMS)
    assert (done.returncode, list(tmp_path.iterdir())) == (0, []), done.stderr
    assert "cpu     works" in done.stdout and "is right on every rank" in done.stdout


@pytest.mark.slow
def test_a_wrong_result_fails_it(tmp_path):
    """The case's N is the one for which a gather is spoilt."""
    done = agg("doctor", cwd=tmp_path, CUDA_VISIBLE_DEVICES="", **WITH_FAULTS)
    assert (done.returncode, "failed: fused gathered a wrong A on rank 1" in done.stdout) == (1, True)
