import pytest
import torch

from agg.comm.out_of_memory import is_out_of_memory
from tests.benchmark.sweep.faults import WITH_FAULTS
from tests.benchmark.sweep.faults.sitecustomize import NO_MEMORY, NO_MEMORY_LATER
from tests.benchmark.sweep.outcome import rows_in
from tests.commands import agg


@pytest.mark.slow
def test_a_shape_that_one_rank_has_no_memory_for_fails_on_all_and_the_sweep_goes_on(tmp_path):
    shapes = f"16x{NO_MEMORY}x16,16x{NO_MEMORY_LATER}x16,16"
    flags = ("--placement", "cpu", "--shapes", shapes, "--impls", "fused", "--iters", "1", "--out", "run.json")
    done = agg("sweep", *flags, cwd=tmp_path, **WITH_FAULTS)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    outcomes = [(row["status"], row.get("error")) for row in rows_in(tmp_path / "run.json")]
    assert outcomes == [("failed", "Rank 1 ran out of memory.")] * 2 + [("ok", None)]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (OSError(12, "Cannot allocate memory"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_it_is_told_from_other_errors(error, expected):
    assert is_out_of_memory(error) == expected
